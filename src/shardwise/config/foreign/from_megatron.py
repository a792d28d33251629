"""Megatron-LM's flags as a run file. A flag that is not known here is refused, since it might change the training."""

import math
import re

from shardwise.config.foreign.megatron_model import count, number, read_network, required, switch
from shardwise.config.foreign.sheet import Sheet, as_number

_SCHEDULES = {"constant": "constant", "linear": "linear", "cosine": "cosine", "WSD": "wsd"}
_IDLE = {
    "ENV_VARS.*": "an environment variable; set it in the shell if you need it",
    """--*fusion* --*overlap* --use-mcore-models --use-flash-attn --attention-backend --transformer-impl --manual-gc*
    --enable-experimental --moe-grouped-gemm --moe-token-dispatcher-type --moe-enable-deepep --moe-*-backend --ddp-*
    --moe-pad-expert-input-to-capacity --delay-wgrad-compute --*cuda-graph* --distributed-* --empty-unused-memory-level
    --no-async-tensor-model-parallel-allreduce --no-persist-layer-norm --use-cpu-initialization --local-rank
    --no-create-attention-mask-in-dataloader --no-check-for-nan-in-loss-and-grad --cp-comm-type --recompute-method
    --recompute-num-layers --recompute-modules --use-legacy-models""": "it tunes Megatron-LM's speed alone",
    "--sequence-parallel": "tensor parallelism always comes with it",
    "--moe-router-dtype --attention-softmax-in-fp32 --accumulate-allreduce-grads-in-fp32": "this is always fp32",
    "--calculate-per-token-loss": "the loss is always the mean over all labelled tokens",
    "--make-vocab-size-divisible-by": "the vocabulary needs no padding",
    "--max-position-embeddings": "rotary positions have no table",
    "--data-cache-path --*mmap* --num-workers --data-impl --num-dataset-builder-threads": "shardwise maps token files",
    "--tokenizer-* --vocab-file --merge-file": "token files need none; for text, set data.tokenizer",
    "--load --pretrained-checkpoint --finetune --no-load-*": (
        "a run resumes from its own folder; to start from weights, give a Hugging Face folder as model.source"
    ),
    "--*ckpt* --no-save-* --async-save": "every checkpoint is whole, and loads at any layout",
    "--exit-duration-in-mins --exit-signal-handler": "a run saves on a signal; see slurm.time",
    "--exit-interval": "to stop early and resume later, set train.stop_at",
    "--deterministic-mode": "it chooses among Megatron-LM's kernels alone",
    "--use-checkpoint-opt*-scheduler --override-opt*-scheduler": "a resume follows the run file's schedule",
    "--log* --no-log-* --tensorboard-* --wandb-* --timing-* --profile* --moe-per-layer-logging": "it only reports",
    "--hysteresis --min-loss-scale": "the loss scale halves at every overflow, down to 1",
}


def from_megatron(sheet: Sheet, gpus: int | None) -> None:
    read_network(sheet)
    _layout(sheet, gpus)
    _optimizer(sheet, _length(sheet))
    _data(sheet)
    count(sheet, "--seed", "seed", 1234)
    sheet.put("--save", "out", sheet.get("--save", str))
    count(sheet, "--save-interval", "checkpoint.every")
    sinks = {"--tensorboard-dir": "tensorboard", "--wandb-project": "wandb"}
    if wanted := [flag for flag in sinks if sheet.values.get(flag)]:
        sheet.put(" ".join(wanted), "log.to", [sinks[flag] for flag in wanted])
        sheet.put("--wandb-project", "log.wandb_project", sheet.get("--wandb-project", str))
    if "model.vocab" not in sheet.run:
        sheet.refuse("--vocab-size", "is not given, as Megatron-LM takes it from the tokenizer; add model.vocab=N")
    sheet.idle(_IDLE)
    for flag in sheet.open_keys():
        if sheet.values[flag] in (False, None):
            sheet.note(flag, "no effect", "it is off")
        elif not flag.startswith("--"):
            sheet.note(flag, "no effect", "it is not a flag")
        else:
            sheet.refuse(flag, f"is not supported, and might change the training; remove it, or add --ignore={flag}")
    sheet.check()


def _layout(sheet: Sheet, gpus: int | None) -> None:
    tp = count(sheet, "--tensor-model-parallel-size", "layout.tp", 1, least=1)
    pp = count(sheet, "--pipeline-model-parallel-size", "layout.pp", 1, least=1)
    cp = count(sheet, "--context-parallel-size", "layout.cp", 1, least=1)
    expert_ranks = 1
    if sheet.run.get("model.experts"):
        expert_ranks *= count(sheet, "--expert-model-parallel-size", "layout.ep", 1, least=1)
        expert_ranks *= count(sheet, "--expert-tensor-parallel-size", "layout.etp", tp, least=1)
    if gpus and gpus % (tp * pp * cp):
        sheet.refuse("--gpus", f"{gpus} is no multiple of tensor × pipeline × context parallelism = {tp * pp * cp}")
    sheet.run["layout.dp"] = gpus // (tp * pp * cp) if gpus else math.lcm(expert_ranks, tp * cp) // (tp * cp)
    if not gpus:
        sheet.remarks.append("layout.dp is the least that the flags allow; give --gpus N for the size of the job.")
    sheet.put(flag := "--use-distributed-optimizer", "layout.zero", int(switch(sheet, flag)))
    sheet.put(flag := "--optimizer-cpu-offload", "layout.offload", switch(sheet, flag) or None)
    chunks = sheet.get(flag := "--num-virtual-stages-per-pipeline-rank", int, 1)
    if each := sheet.get("--num-layers-per-virtual-pipeline-stage", int):
        flag = "--num-layers-per-virtual-pipeline-stage"
        chunks, rest = divmod(sheet.run.get("model.layers", 0), pp * each)
        if rest:
            sheet.refuse(flag, f"× the {pp} pipeline ranks does not divide --num-layers; change one of them")
    sheet.put(flag, "layout.schedule", "interleaved" if chunks > 1 and pp > 1 else "1f1b")
    sheet.put(flag, "layout.chunks", chunks if chunks > 1 and pp > 1 else None)
    kinds, usual = {"none": None, "selective": "selective", "full": "full"}, switch(sheet, "--recompute-activations")
    recompute = sheet.choice("--recompute-granularity", kinds, "selective" if usual else "none")
    sheet.put("--recompute-granularity --recompute-activations", "layout.recompute", recompute)
    sheet.put(flag := "--overlap-moe-expert-parallel-comm", "layout.overlap", switch(sheet, flag) or None)


def _length(sheet: Sheet) -> int:
    """Gives the global batch."""
    required(sheet, "--seq-length", "train.seq_len")
    micro = required(sheet, "--micro-batch-size", "train.micro_batch")
    batch = count(sheet, "--global-batch-size", "train.global_batch", micro * sheet.run["layout.dp"]) or 1
    sheet.put("--train-iters --train-samples", "train.steps", _steps(sheet, "--train", batch))
    count(sheet, "--eval-interval", "train.eval_every")
    sheet.put("--eval-iters", "train.eval_batches", sheet.get("--eval-iters", int) or None)
    sheet.idle({"--eval-iters": "a run with held-out data always ends with a validation"})
    fp16, bf16 = switch(sheet, "--fp16"), switch(sheet, "--bf16")
    if fp16 and bf16:
        sheet.refuse("--fp16", "and --bf16 are both given; keep one")
    sheet.put("--fp16 --bf16", "train.precision", "fp16" if fp16 else "bf16" if bf16 else "fp32")
    number(sheet, "--initial-loss-scale", "train.loss_scale", 2.0**32 if fp16 else None)
    count(sheet, "--loss-scale-window", "train.loss_scale_window")
    return batch


def _steps(sheet: Sheet, stem: str, batch: int) -> int | None:
    steps, samples = sheet.get(f"{stem}-iters", int), sheet.get(f"{stem}-samples", int)
    if steps and samples:
        sheet.refuse(f"{stem}-iters", f"and {stem}-samples are both given; keep one")
    return steps if samples is None else samples // batch


def _optimizer(sheet: Sheet, batch: int) -> None:
    sheet.put("--optimizer", "optimizer.name", sheet.choice("--optimizer", {"adam": "adamw"}, "adam"))
    betas = [sheet.get("--adam-beta1", float, 0.9), sheet.get("--adam-beta2", float, 0.999)]
    sheet.put("--adam-beta1 --adam-beta2", "optimizer.betas", betas)
    number(sheet, "--adam-eps", "optimizer.eps", 1e-8)
    number(sheet, "--weight-decay", "optimizer.weight_decay", 0.01)
    number(sheet, "--clip-grad", "optimizer.clip", 1.0)
    number(sheet, "--lr", "optimizer.lr")
    number(sheet, "--min-lr", "optimizer.min_lr")
    sheet.put("--lr-decay-style", "optimizer.schedule", sheet.choice("--lr-decay-style", _SCHEDULES, "linear"))
    steps = sheet.run.get("train.steps", 0)
    decay = _steps(sheet, "--lr-decay", batch) or steps
    change = f"the rate decays over all {steps:,} steps, not over {decay:,}"
    sheet.note(
        "--lr-decay-iters --lr-decay-samples", *(("used", "train.steps") if decay == steps else ("changed", change))
    )
    warmup = _steps(sheet, "--lr-warmup", batch) or int(decay * sheet.get("--lr-warmup-fraction", float, 0.0))
    sheet.put("--lr-warmup-iters --lr-warmup-samples --lr-warmup-fraction", "optimizer.warmup_steps", warmup)
    sheet.note("--lr-warmup-init", "changed" if sheet.get("--lr-warmup-init", float) else "used", "warm-up starts at 0")
    if (tail := _steps(sheet, "--lr-wsd-decay", batch)) and steps:
        sheet.put("--lr-wsd-decay-*", "optimizer.decay_share", tail / steps, "the rate falls in a line")


def _data(sheet: Sheet) -> None:
    words = sheet.get("--data-path", str, "").split()
    weights = [as_number(word) for word in words[::2]]
    if words and len(words) % 2 == 0 and not any(isinstance(each, str) for each in weights):
        sheet.put("--data-path", "data.weights", weights)
        words = words[1::2]
    sheet.put("--data-path", "data.paths", [f"{prefix}.bin" for prefix in words] or None)
    if (split := sheet.get("--split", str)) is not None:
        shares = [as_number(each) for each in re.split("[,/]", split)]
        if len(shares) > 3 or any(isinstance(each, str) or each < 0 for each in shares) or not shares[0]:
            sheet.refuse("--split", "must be up to three shares, such as 99,1,0")
        else:
            change = "the test share is held out with it" * any(shares[2:])
            sheet.put("--split", "data.holdout", sum(shares[1:]) / sum(shares), change)
    if all([switch(sheet, "--reset-attention-mask"), switch(sheet, "--reset-position-ids")]):
        change = "" if switch(sheet, "--eod-mask-loss") else "labels stop at a boundary too, as with --eod-mask-loss"
        sheet.put("--reset-attention-mask --reset-position-ids --eod-mask-loss", "data.document_masks", True, change)
    if sheet.get("--tokenizer-type", str) == "HuggingFaceTokenizer":
        sheet.put("--tokenizer-type --tokenizer-model", "data.tokenizer", sheet.get("--tokenizer-model", str))
