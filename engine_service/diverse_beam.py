"""Diverse beam search (Vijayakumar et al., 2016), as a plugin: it uses the public interface alone."""

from collections import Counter

from engine_service import api


def diverse_beam_search(request: api.Request, num_beam_groups: int, diversity_penalty: float) -> api.Steps[None]:
    """Groups search in turn, and each pays for the tokens that the groups before it have just taken."""
    beams = request.options.num_beams
    if type(num_beam_groups) is not int or num_beam_groups < 2 or beams % num_beam_groups:
        raise api.ArgumentError(f"num_beam_groups is {num_beam_groups!r}; it must be 2 or more and divide num_beams")
    if not isinstance(diversity_penalty, int | float) or not 0 < diversity_penalty < 1e30:
        raise api.ArgumentError(f"diversity_penalty is {diversity_penalty!r}; it must be a number above 0")
    if request.options.samples:
        raise api.ArgumentError("do_sample is set, but the search does not sample")

    first, stream = request.branch(), api.BeamStream(request)
    logits = (yield from request.logits([first])).rows([0] * num_beam_groups)
    groups = [api.Beams(request, beams // num_beam_groups, first.fork()) for _ in range(num_beam_groups)]
    first.release()
    try:
        while True:
            taken: Counter[int] = Counter()
            row = 0
            for group in (group for group in groups if group.branches):
                rows = slice(row, row := row + len(group.branches))
                bias = {token: -diversity_penalty * count for token, count in taken.items()}
                yield from group.step(logits.rows(rows), bias)
                taken.update(group.last_tokens)
            branches = [branch for group in groups for branch in group.branches]
            if not branches:
                break
            stream.update([hypothesis for group in groups for hypothesis in group.running + group.finished])
            logits = yield from request.logits(branches)
    except api.OutOfCapacity:
        for group in groups:
            group.cut_short(api.FinishReason.CAPACITY)
    stream.finish([hypothesis for group in groups for hypothesis in group.finished])


def register(plugins: api.Plugins) -> None:
    plugins.add_strategy("diverse_beam_search", diverse_beam_search)
