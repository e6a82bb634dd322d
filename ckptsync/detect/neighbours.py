"""What the other candidates say about one: that its weights lie with them, or that its name is on its way to theirs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptsync.detect.claim import Candidate
from ckptsync.detect.model import Known
from ckptsync.detect.names import (
    base,
    is_export,
    is_helper,
    is_only_temporary,
    is_payload,
    join,
    parent,
    without_temporary_word,
)
from ckptsync.detect.numbers import guessed_step, series_of


def among_others(candidates: Sequence[Candidate], known: Sequence[Known]) -> Iterator[Candidate]:
    with_weights = {
        each.series for each in candidates if not each.claim.is_part and _has_weights(each.path, each.files)
    }
    with_weights |= {
        each.series for each in known if each.layout != "companion" and _has_weights(each.path, list(each.files))
    }
    series = {each.series for each in candidates} | {each.series for each in known}
    for candidate in candidates:
        claim, final = candidate.claim, without_temporary_word(base(candidate.path))
        is_on_its_way = final and (
            guessed_step(final) is not None or series_of(join(parent(candidate.path), final)) in series
        )
        if is_on_its_way or (is_only_temporary(base(candidate.path)) and with_weights - {candidate.series}):
            claim = replace(claim, lacks="it has a temporary name", is_temporary=True)
        elif claim.is_part and with_weights and candidate.series not in with_weights:
            is_one_kind = not candidate.directories and len(set(map(series_of, candidate.files))) == 1
            claim = replace(claim, lacks="", layout="companion" if is_one_kind else claim.layout)
        yield candidate if claim is candidate.claim else replace(candidate, claim=claim)


def _has_weights(path: str, files: Sequence[str]) -> bool:
    return not is_export(base(path)) and any(is_payload(file) and not is_helper(file) for file in files)
