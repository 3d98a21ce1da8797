"""Numbers as people and models write them, read exactly and in linear time."""

import re
from fractions import Fraction

MOST_DIGITS = 1000

_SIGNS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    dict.fromkeys("−–‒", "-")
    | dict.fromkeys("\u00a0\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u2028\u2029\x85", "\n")
    | {"×": "*", "·": "*", "÷": "/", "⁄": "/", "≈": "=", "²": "^2", "³": "^3", "。": ". "}
    | {"½": "1/2", "⅓": "1/3", "⅔": "2/3", "¼": "1/4", "¾": "3/4", "⅕": "1/5", "⅛": "1/8"}
)
_BESIDE_WHOLE = re.compile(r"(?<=\d)(?=[½⅓⅔¼¾⅕⅛])")
_MARKUP = re.compile(
    r"(?P<frac>\\[dt]?frac(?:\{(-?[\d.]{1,40})\}|(\d))(?:\{([\d.]{1,40})\}|(\d)))"
    r"|(?P<comma>(?<=\d)(?:\{,\}|\\,|,\\!)(?=\d{3}))|(?P<times>\\times|\\cdot)|(?P<divide>\\div)|(?P<equal>\\approx)"
    r"|(?P<power>\^\{(-?\d{1,12})\})|(?P<either>\\pm|±)|(?P<function>\\(?:sqrt|pi|[dt]?frac))"
    r"|\\[a-z]{1,20}|\\[,;:! \[\]()]|\*\*|[\\{}`_]|<<[^<>\n]{0,200}>>"
)
_MARKUP_SIGN = re.compile(r"[\\{}`_]|\*\*|<<")
_SCALES = {
    "k": 10**3, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12,
    "dozen": 12, "千": 10**3, "万": 10**4, "亿": 10**8,
}  # fmt: skip
NUMBER = re.compile(
    r"(?=[-$€£¥\d.])(?<![\d^])(?<!\^-)(?P<sign>(?<![a-z\d)%])-[$€£¥]?|[$€£¥]-)?"
    r"(?:(?P<whole>\d{1,40}+) {1,2}(?=\d{1,40}+/\d))?"
    r"(?P<digits>\d{1,3}(?:,\d{3})++(?!\d)(?:\.\d++)?|\d{1,3}(?: \d{3})++(?![\d/])|\d++(?:\.\d++)?|(?<![a-z.])\.\d++)"
    r"(?:/(?P<under>\d++(?:\.\d++)?))?"
    r"(?:(?:e| {0,3}[*x] {0,3}10\^)(?P<tens>[-+]?\d++)|\^(?P<power>-?\d++))?"
    r"(?:(?P<k>k)\b| ?(?P<scale>(?:hundred|thousand|[mb]illion|trillion|dozen)\b|[千万亿]))?",
    re.ASCII,
)
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: n for n, word in enumerate(_UNITS.split())} | {w: 20 + 10 * n for n, w in enumerate(_TENS.split())}
_UNIT_WORD, _TEN_WORD = "|".join(_UNITS.split()), "|".join(_TENS.split())
_SMALL = rf"(?:(?:{_TEN_WORD})(?:[- ](?:{'|'.join(_UNITS.split()[1:10])})\b)?|{_UNIT_WORD})\b"
_SCALE = r"(?:hundred|thousand|[mb]illion|trillion|dozen)\b"
_SPELLED = re.compile(
    rf"\b(minus |negative )?((?:{_SMALL}|a(?= {_SCALE}))(?: {_SCALE}(?:,? (?:and )?{_SMALL})?){{0,8}})"
)


def plain_signs(text: str) -> str:
    """Full-width and typographic characters as their ASCII forms."""
    return text if text.isascii() else _BESIDE_WHOLE.sub(" ", text).translate(_SIGNS)


def strip_markup(text: str) -> str:
    """Without LaTeX, Markdown and calculator notes."""
    return _MARKUP.sub(_replacement, text) if _MARKUP_SIGN.search(text) else text


def _replacement(match: re.Match[str]) -> str:
    if match["frac"]:
        after_whole = match.string[match.start() - 1 : match.start()].isdigit()
        return f"{' ' * after_whole}{match[2] or match[3]}/{match[4] or match[5]}"
    if match["power"]:
        return "^" + match[0][2:-1]
    words = {"comma": ",", "times": "*", "divide": "/", "equal": "=", "either": " or ", "function": " 0 * "}
    return words.get(match.lastgroup or "", "" if match[0] == "\\" or match[0][0] == "<" else " ")


def value(number: re.Match[str]) -> Fraction | None:
    """What a match of NUMBER is worth; None if it has no value or one too large to write out."""
    if len(number[0]) > MOST_DIGITS:
        return None
    sign, whole, digits, under, tens, power, k, scale = number.groups()
    digits = digits.replace(",", "").replace(" ", "")
    result = Fraction(digits) if "." in digits else Fraction(int(digits))
    if under:
        if not Fraction(under):
            return None
        result = result / Fraction(under) + int(whole or 0)
    if tens or power:
        if abs(int(tens or power)) * (1 if tens else len(number[0])) > MOST_DIGITS or not result:
            return None
        result = result * Fraction(10) ** int(tens) if tens else result ** int(power)
    if k or scale:
        result *= _SCALES[k or scale]
    return -result if sign else result


def parse(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else."""
    if text.isascii() and text.isdigit() and len(text) <= MOST_DIGITS:
        return Fraction(int(text))
    number = NUMBER.fullmatch(strip_markup(plain_signs(text).lower()).strip(" \n$€£¥%").replace("- ", "-"))
    return number and value(number)


def spell_in_digits(text: str) -> str:
    """`seventy-two` as `72`."""
    return _SPELLED.sub(_digits, text)


def _digits(match: re.Match[str]) -> str:
    total = current = 0
    for word in re.findall("[a-z]+", match[2]):
        if word in ("hundred", "dozen"):
            current = (current or 1) * _SCALES[word]
        elif word in _SCALES:
            total, current = total + (current or 1) * _SCALES[word], 0
        else:
            current += _WORDS.get(word, 0)
    return f"{'-' if match[1] else ''}{total + current}"


def size(number: Fraction) -> float:
    """The absolute value, capped where a float ends."""
    return float(abs(number)) if number.numerator.bit_length() - number.denominator.bit_length() < 900 else 2.0**900


def write(number: Fraction) -> str:
    """An integer or a decimal where that is exact, and otherwise a fraction."""
    if number.denominator == 1:
        return str(number.numerator)
    for places in range(1, 20):
        if 10**places % number.denominator == 0:
            whole, part = divmod(int(abs(number) * 10**places), 10**places)
            return f"{'-' if number < 0 else ''}{whole}.{part:0{places}}"
    return str(number)
