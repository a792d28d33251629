"""A wheel, and an install from a git URL, each work outside the checkout. Nothing is downloaded."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import import_module
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from runs import try_train, write_run

ROOT = Path(__file__).parents[1]
SMALL = "train.steps=2", "train.eval_batches=1", "train.seq_len=16", "model.layers=1"
DEEPSPEED_SCRIPT = """
from importlib.metadata import files

import deepspeed
import torch

config = {"train_batch_size": 1, "optimizer": {"type": "Adam", "params": {"lr": 0.1}}}
engine, *_ = deepspeed.initialize(model=torch.nn.Linear(2, 1), config=config)
before = engine(torch.ones(2))
engine.backward(before.sum())
engine.step()
print(files("deepspeed"), f"{(before - engine(torch.ones(2))).item():.2f}")
"""


def run(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def pip(verb, *words):
    run(sys.executable, "-m", "pip", "--no-cache-dir", verb, "--no-index", "--no-deps", "--no-build-isolation", *words)


def wheel(project):
    pip("wheel", project)
    return next(Path().glob("*.whl"))


def git_url(project):
    who = "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"
    for words in (["init"], ["add", "."], [*who, "commit", "-m", "All"]):
        run("git", *words, cwd=project)
    return f"git+{project.as_uri()}"


def files(folder, but=()):
    found = (each for each in folder.rglob("*") if each.is_file() and each.name not in but)
    return {each.relative_to(folder): each.read_bytes() for each in found if "__pycache__" not in each.parts}


def installed_from(packaged, folder):
    project, site = folder / "project", folder / "site"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    pip("install", "--no-compile", "--target", site, packaged(project))
    assert files(site / "shardwise") == files(project / "src/shardwise")
    shutil.rmtree(project)
    return site


def test_an_install_trains_fine_tunes_plans_draws_reports_and_runs_deepspeed(tmp_path):
    site, from_git = (installed_from(each, tmp_path / each.__name__) for each in (wheel, git_url))
    origin = {"direct_url.json", "RECORD"}  # they differ only in where they came from, so one run stands for both
    assert files(site, but=origin) == files(from_git, but=origin)

    def installed(*words):
        done = run(
            sys.executable,
            *words,
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(site), os.environ["PYTHONPATH"]])},
        )
        assert done.stderr == ""
        return done.stdout

    assert installed("-c", "import shardwise; print(shardwise.__file__)").startswith(str(site))
    program = site / "bin/shardwise"
    Path("script.py").write_text(DEEPSPEED_SCRIPT)
    assert installed(program, "run", "script.py") == "None 0.30\n"  # the real one would list its files
    said = installed(program, "train", "demo", *SMALL)
    assert "The model writes" in said
    # The cache knows kernels by the text of all their sources, so these have them only if the sources that came build.
    assert "without fused kernels" not in said or not shutil.which("g++")
    assert json.loads(installed(program, "plan", "city-1024", "--json"))["fits"]
    installed(program, "view", "runs/demo")
    assert 'id="city"' in Path("runs/demo/view.html").read_text()
    installed(program, "export", "runs/demo", "base")
    lora = "model.source=base", "lora.rank=2", "out=runs/tuned", "layout.dp=1", "layout.ep=1", "train.sample_prompt=''"
    installed(program, "train", "demo", *SMALL, *lora)
    assert "lora" in Path("runs/tuned/checkpoints/step-000002/manifest.json").read_text()
    installed(program, "report", "runs/demo", "runs/tuned", "-o", "report.html")
    assert "tuned" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("module", "override"),
    [("pyarrow", "data.paths=['a.parquet']"), ("tensorboard", "log.to=['tensorboard']"), ("wandb", "log.to=['wandb']")],
)
def test_a_missing_extra_names_the_command_that_installs_it_in_a_clone(module, override, monkeypatch):
    write_run()
    Path("a.parquet").write_bytes(b"PAR1")
    monkeypatch.setitem(sys.modules, module, None)
    extra = re.search(r"`pip install '\.\[(\w+)\]'` in your clone", str(try_train(override).error))[1]
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra] == [module]


def imports_in(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((each.name, None) for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((node.module, each.name) for each in node.names)


def test_the_source_imports_only_what_an_install_brings():
    """The installs above borrow this environment's packages, so they would not notice an undeclared one."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [
        *project["dependencies"],
        *(each for extra in project["optional-dependencies"].values() for each in extra),
    ]
    declared = {re.match(r"[\w-]+", each)[0].lower().replace("_", "-") for each in wanted}
    owners = packages_distributions()
    used = {module.partition(".")[0] for module, _ in imports_in(ROOT / "src")} - sys.stdlib_module_names
    undeclared = {
        each for each in used if not declared & {name.lower().replace("_", "-") for name in owners.get(each, ())}
    }
    assert undeclared <= {"shardwise", "pydantic_core", "markupsafe", "triton"}  # of pydantic, Jinja2 and CUDA's torch


@pytest.mark.parametrize("folder", ["benchmarks", "examples"])
def test_scripts_that_no_test_runs_import_what_exists(folder):
    for module, name in imports_in(ROOT / folder):
        if module.partition(".")[0] == "shardwise" and not hasattr(import_module(module), name or "__name__"):
            import_module(f"{module}.{name}")


def test_what_runs_leave_in_a_checkout_does_not_reach_the_linter():
    root = Path(__file__).parents[1]
    shutil.copy(root / "pyproject.toml", ".")
    shutil.copytree(root / "tests", "tests", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in ("runs", "sweeps", "rig", "models/mine"):
        Path(folder).mkdir(parents=True)
        Path(folder, "modelling.py").write_text("import os,sys")
    for check in (["check"], ["format", "--check"]):
        done = subprocess.run([sys.executable, "-m", "ruff", *check, "--no-cache", "."], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
