"""A run's data in words, printed before it starts."""

from contextlib import suppress
from itertools import groupby

from shardwise.cli.terminal import counted, fact, rounded
from shardwise.config.run import Run
from shardwise.data.dataset import UNLABELLED, Dataset
from shardwise.data.stream import Stream
from shardwise.data.tokenizer import tokenizer_of
from shardwise.errors import InputError

SHOWN_CHARACTERS = 200  # of each stretch of the sample
SHOWN_STRETCHES = 8


def data_origin(run: Run) -> str:
    demo = "the demo corpus (Python's documentation topics and standard library), as data.paths is not set"
    return demo if run.data.paths is None else ", ".join(run.data.paths)


def print_data(run: Run, dataset: Dataset) -> None:
    training, held_out, origin = dataset.training, dataset.held_out, data_origin(run)
    if run.data.paths is not None:
        origin += f" ({counted(len({file.name for file in training.files}), 'file')})"
    taken = dataset.position(run.last_step)
    validation = f"{rounded(held_out.tokens)} held out" if held_out.samples else "none held out (see data.holdout)"
    fact("data", origin)
    fact(
        "", f"{rounded(training.tokens)} tokens to train on ({taken / dataset.epoch_samples:.3g} epochs), {validation}"
    )
    weights = dataset.weights or ()
    for path, weight, samples in zip(run.data.paths or (), weights, training.source_samples, strict=False):
        share = weight / sum(weights)
        fact(
            "", f"{share:6.1%} from {path}: {counted(samples, 'sample')}, {share * taken / max(samples, 1):.3g} epochs"
        )
    for name, stream in dataset.validation_sets.items():
        fact("", f"validation set {name}: {rounded(stream.tokens)} tokens")
    if vocabulary := next((file.vocabulary for file in training.files if file.vocabulary), None):
        fact("", f"tokenizer: {vocabulary.tokenizer} ({vocabulary.size:,} ids)")
    if dataset.skipped:
        fact("", f"{counted(dataset.skipped, 'record')} left out for having no text or no answer")
    undivided = [file.name for file in training.files if file.documents is None]
    if run.data.document_masks and run.data.eos_id is None and undivided:
        fact("", f"{undivided[0]} counts as one document; data.eos_id names a token that divides it")
    if training.examples:
        _print_examples(run, training)
        _print_sample(run, training)


def _print_examples(run: Run, stream: Stream) -> None:
    parts = stream.examples.values()
    cut_short, unanswered, longest = zip(*(part.truncations() for part in parts), strict=True)
    placing = "one to a sample"
    if run.data.pack_examples:
        placing = f"packed into {counted(sum(part.samples for part in parts), 'sample')}"
        placing += "" if run.data.document_masks else " in which they see each other (see data.document_masks)"
    fact("examples", f"{sum(part.count for part in parts):,}, {placing}")
    truncated = f"{sum(cut_short):,} truncated at train.seq_len = {run.train.seq_len:,}"
    if sum(unanswered):
        truncated += f", {sum(unanswered):,} of them before their answer"
    fact("", f"{truncated}; the longest has {max(longest):,} tokens")


def _print_sample(run: Run, stream: Stream) -> None:
    """Decoded from the very arrays that a step would take."""
    first, part = next(iter(stream.examples.items()))
    sample = stream.read([first])
    real, labels = int(sample.real.sum()), sample.labels[0].tolist()
    ids = [*sample.tokens[0, :real].tolist(), *(label for label in labels[-1:] if label != UNLABELLED)]
    learnt = [False, *(label != UNLABELLED for label in labels)]
    tokenizer = None
    with suppress(InputError):  # token files need no tokenizer, and without theirs the ids are shown
        tokenizer = tokenizer_of(run)
    if tokenizer and part.file.vocabulary and tokenizer.vocabulary.fingerprint != part.file.vocabulary.fingerprint:
        tokenizer = None
    stretches = groupby(zip(ids, learnt, strict=False), key=lambda pair: pair[1])
    for number, (is_learnt, pairs) in zip(range(SHOWN_STRETCHES), stretches, strict=False):
        stretch = [token for token, _ in pairs]
        shown = repr(tokenizer.decode(stretch) if tokenizer else stretch)
        if len(shown) > SHOWN_CHARACTERS:
            shown = f"{shown[: SHOWN_CHARACTERS // 2]} … {shown[-SHOWN_CHARACTERS // 2 :]}"
        fact("" if number else "sample", f"{'learnt' if is_learnt else 'masked'}  {shown}")
