"""Finding the final answer in a completion. The last one counts, whatever its marker."""

import re
from collections import deque
from fractions import Fraction

from rewardline.tasks import numbers

MOST_MARKERS = 8
MOST_ANSWER_CHARS = 4000

_THINK = re.compile(r"</?think>")
_CONTROL = re.compile(r"<\|\w{1,40}\|>|</s>|<end_of_turn>|<eos>")
_MARKER = re.compile(
    r"answer(?:[*_ ]{0,4}(?:[:=]|\b(?:is|would be|will be)\b[*_ ]{0,4}:?)|[*_ ]{0,4}(?=\r?\n)|>)"
    r"|####++|\\boxed ?\{|答案[是为:]{0,2}|\na:",
    re.IGNORECASE | re.ASCII,
)
_LOWER_MARKER = re.compile(_MARKER.pattern)
_HEADING = re.compile(r" *(?:\d+[.):] +\**[a-z]|\**step\b)")
_BRACE = re.compile(r"[{}]")
_LINE = re.compile(r"[\s*_>:#`]*+(?:(?:\$\$|\\\[)\s*+)?([^\n]*+(?:\n\W{0,8}or\b[^\n]*)?)")
_LABEL = re.compile(r"\bstep \d++|^[ #*]{0,8}\d{1,2}[.)](?= )", re.MULTILINE)
_HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively)\b|或")
_LIST = re.compile(r"[\s$€£%()\[\]\"']*(?:(?:[a-z]+ ?)?[,;|&~]\s*(?:and)?|(?:[a-z]+ )?and|to|-)?[\s$€£()\[\]\"']*")
_OPERATION = re.compile(r"[%)]*(?: ?[a-z$°/]+){0,3}[ )]*(?:([-+*/x^])|=(?: ?[a-z]+ ?=)?)[ ($€£]*")
_ASIDE = re.compile(r"\b(?:in|after|for|on|with|over|per|at|during|all|of the) (?:the )?$")
_OR_BEFORE = re.compile(r"[\d}>][^\n\d.]{0,20}\bor\b[^\n\w]{0,8}(?:final |the )?$")
_BOX_BEFORE = re.compile(r"\\boxed\{([^\n]{0,60})\}[ $,;]*(?:and)?[ $]*$")
_LAST_DIGIT = re.compile(r"(?s:.*)[0-9]")


def visible(completion: str) -> str | None:
    """The text outside `<think>` blocks, or None if one never closes. The prompt may hold the opening tag."""
    if "<" not in completion:
        return completion
    kept: list[str] = []
    thinking, start = False, 0
    for tag in _THINK.finditer(completion):
        closes = tag[0][1] == "/"
        if not thinking:
            kept = [] if closes else [*kept[-MOST_MARKERS:], completion[start : tag.start()]]
        thinking, start = not closes, tag.end()
    return None if thinking else _CONTROL.sub("", "\n".join([*kept, completion[start:]]))


def final_number(text: str) -> Fraction | None:
    """The one number given as the answer: at the last marker, or else the last in the text."""
    text = "\n" + numbers.plain_signs(text).lower()
    for marker in reversed(deque(_LOWER_MARKER.finditer(text), MOST_MARKERS)):
        stated = _stated(text, marker)
        if stated is None:
            continue
        span, binding = stated
        span = numbers.strip_markup(span)
        found = list(numbers.NUMBER.finditer(span))
        if not found:
            found = list(numbers.NUMBER.finditer(span := numbers.spell_in_digits(span)))
        if not binding and not _reads_as_answer(span, found, is_last=text.find("\n", marker.end(), -1) < 0):
            continue
        answer = _single(span, found) if found else None
        return None if _offers_another(text, marker, answer) else answer
    return _last_number(text)


def final_text(text: str) -> str:
    """What follows the last marker, or the whole text if it has none."""
    for marker in reversed(deque(_MARKER.finditer(text), MOST_MARKERS)):
        if stated := _stated(text, marker):
            rest = text[marker.end() :].strip()
            is_block = marker[0][-1] not in "{>" and rest[:1] in ("{", "[", "`")
            return (rest if is_block else stated[0]).strip()
    return text.strip()


def _stated(text: str, marker: re.Match[str]) -> tuple[str, bool] | None:
    """The text that a marker introduces, and whether the marker means an answer beyond doubt."""
    kind, start = marker[0].lower(), marker.end()
    before, rest = text[max(0, marker.start() - 8) : marker.start()].lower(), text[start : start + MOST_ANSWER_CHARS]
    if kind == "answer>":
        end = rest.lower().find("</answer>")
        return (rest if end < 0 else rest[:end], True) if before.endswith("<") else None
    if kind.startswith("\\boxed"):
        depth = 1
        for brace in _BRACE.finditer(rest):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                return rest[: brace.start()], True
        return "", True
    line = _LINE.match(rest)
    assert line
    if kind.startswith("#"):
        is_heading = _HEADING.match(rest) and rest[line.end() :].strip()
        return None if is_heading else (line[1], not rest[line.end() :].strip())
    if kind.rstrip("*_ ") == "answer" and not before.rstrip(" *").endswith(("#", "final")):
        return None
    return line[1], kind.startswith("答") or (before.endswith("final ") and kind.rstrip("*_ ")[-1] in ":r")


def _reads_as_answer(span: str, found: list[re.Match[str]], is_last: bool) -> bool:
    """`Answer:` may also open the working, and `the answer is` an ordinary sentence."""
    if not found:
        return False
    return is_last or (not re.search("[a-z]{4}", span[: found[0].start()]) and "=" not in span)


def _single(span: str, found: list[re.Match[str]]) -> Fraction | None:
    """The span's answer: its first number, or the result of its calculation. Several candidates are none."""
    first = next((at for at, number in enumerate(found) if not _ASIDE.search(span[: number.start()][-16:])), 0)
    answer, unfinished, previous, settled = numbers.value(found[first]), False, found[first], False
    for number in found[first + 1 :]:
        gap, previous = span[previous.end() : number.start()], number
        if _HEDGE.search(gap) and numbers.value(number) != answer:
            return None
        if settled or len(gap) > 60:
            settled = True
        elif operation := _OPERATION.fullmatch(gap):
            unfinished = bool(operation[1])
            answer = answer if unfinished else numbers.value(number)
        elif _LIST.fullmatch(gap) and not _explains(span, gap, number) and numbers.value(number) != answer:
            return None
        else:
            settled = True
    return None if unfinished else answer


def _explains(span: str, gap: str, number: re.Match[str]) -> bool:
    """In `72 (6 trays of 12)` the bracket explains; in `72 (73)` it offers another."""
    return "(" in gap and not span[number.end() :].startswith(")")


def _offers_another(text: str, marker: re.Match[str], answer: Fraction | None) -> bool:
    before = text[max(0, marker.start() - 100) : marker.start()]
    if box := _BOX_BEFORE.search(before.replace("} or ", "} ")):
        return numbers.parse(box[1]) != answer
    return "or" in before and bool(_OR_BEFORE.search(before))


def _last_number(text: str) -> Fraction | None:
    text = numbers.strip_markup(_LABEL.sub(" ", text))
    if not _LAST_DIGIT.match(text):
        text = numbers.spell_in_digits(text[-MOST_ANSWER_CHARS:])
    if not (last := _LAST_DIGIT.match(text)):
        return None
    start = max(text.rfind("\n", 0, last.end()) + 1, last.end() - MOST_ANSWER_CHARS)
    found = deque(numbers.NUMBER.finditer(text, start, last.end() + 12), 2)
    if not found:
        return None
    answer = numbers.value(found[-1])
    if len(found) == 2 and numbers.value(found[0]) != answer:
        gap = text[found[0].end() : found[1].start()]
        if len(gap) < 30 and (_HEDGE.search(gap) or gap.strip(" $") in ("", ",", ";", "-", ", and")):
            return None
    return answer
