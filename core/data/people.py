"""Telling a column that stands for people, by its heading or by its values."""

import re
import unicodedata
from collections.abc import Callable

from fedthorn.core.data.cells import Cells

PERSON = (
    "patient|patientin|paciente|pat|pt|u?subj|subject|participant|person|individual|respondent"
    "|donor|member|student|employee|customer|user|speaker|resident|guest"
)
CARER = "doctor|physician|surgeon|nurse|clinician|provider|gp|arzt|medecin|author|owner|contact"
PART_OF_NAME = "first|last|full|given|family|middle|maiden|sur|fore|vor|nach|f|l"
NUMBER = "no|nr|nbr|num|number|nummer"
NUMBERED_PERSON = re.compile(
    f"({PERSON})(id|{NUMBER}|code|key)|(hospital|nhs|chart|record|case|account|fall)({NUMBER})"
    "|.*mrn|ssn"
)
PERSONS_NAME = re.compile(rf"({PERSON}|{CARER})?s?({PART_OF_NAME})?name|nom|prenom|nombre|apellido")
NAME_ABROAD = re.compile(r"氏名|姓名|名前|성명|이름|\b(фио|имя|фамилия|الاسم)\b")
TITLED = re.compile(r"(Dr|Mr|Mrs|Ms|Miss|Prof|Herr|Frau|Mme)\b\.? *\w")
EMAIL = re.compile(r"[^@\s]+@[^@\s]+\.\w+")
PLACES = {"san", "santa", "sao", "saint", "st", "port", "fort", "mount", "lake"}
GIVEN_NAMES = frozenset(
    """
    aaron abdul adam adriana ahmed aiko aisha akira alan albert alejandro alex alexander ali alice
    amanda amelia amina amir amit amy ana anders andrea andreas andrew angela anil anita ann anna
    anne anthony antonio arjun arthur ava barbara ben benjamin betty bob brian bruno camille carl
    carla carlos carmen carol caroline catherine charles charlotte chen chloe chris christian
    christina christine christopher claire clara claudia daniel david deborah deepak dennis diana
    diego dmitri donald donna dora dorothy edward elena elif elizabeth ella emil emily emma eric
    erik erika ethan eva fatima felix fernando fiona francesca francisco francois frank gabriel gary
    george giovanni giulia giuseppe grace greta hana hannah hans harry hassan helen henry hiroshi
    hugo ian ibrahim ida igor ines ingrid irene irina isaac isabel isabella ivan jack jacob jakob
    james jan jane janet jason javier jean jeffrey jennifer jessica jing joao johann john jonas
    jonathan jorge jose joseph joshua juan julia julie jurgen karen karl kate katherine kenji
    kevin kimberly klaus kofi kwame lars laura lea lena leo leila li liam lina linda lisa louis luca
    lucas lucia lucy luis lukas manuel marco marcus margaret maria marie mario mark marta martha
    martin mary matteo matthew max maya mehmet mei melissa mia michael michelle miguel ming mohamed
    mohammed monica muhammad mustafa nadia nancy natalia nicholas nicolas nicole nina noah nora olga
    oliver olivia omar oscar otto pablo paolo patricia patrick paul paula pedro peter petra philip
    pierre piotr priya rachel rafael rahul raj ravi rebecca richard rita robert roberto ronald rosa
    ruth ryan sabine sam samuel sandra sanjay sara sarah scott sean sebastian sergei sharon simon
    sofia sophia sophie stefan stephanie stephen steven susan sven tanya teresa theo thomas tim
    timothy tom tomas ursula vera victor vincent walter wei william wolfgang yan yuki yusuf zoe
    """.split()  # noqa: SIM905
)
"""Common ones. They need only cover a share of a column, in whichever part of the world."""
SHARE_OF_GIVEN_NAMES = 0.15
FEWEST_GIVEN = 5
"""So many different ones tell names however they are written, and two if with capitals."""
MOST_READ = 2000


def words_of(text: str) -> list[str]:
    """In lower case and without accents. `SubjectID` has two."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", plain)]


def numbers_people(heading: str) -> bool:
    """As `patient_id`, `SUBJID` and `patient_nbr` do."""
    return bool(NUMBERED_PERSON.fullmatch("".join(words_of(heading))))


def is_a_person(heading: str) -> bool:
    """As `subject` is. It may well hold something else, such as yes and no."""
    return bool(re.fullmatch(PERSON, "".join(words_of(heading))))


def holds_names(heading: str, cells: Cells) -> bool:
    if cells.plain_numbers is not None or cells.holds_dates:
        return False
    values, squashed = cells.names(MOST_READ), "".join(words_of(heading))
    if not values or PERSONS_NAME.fullmatch(squashed) or NAME_ABROAD.search(heading.casefold()):
        return bool(values)

    def most(test: Callable[[str], object]) -> bool:
        return 2 * sum(bool(test(value)) for value in values) > len(values)

    if most(EMAIL.fullmatch) or most(TITLED.match):
        return True
    written = most(_is_written_as_a_name)
    if written and re.fullmatch(f"{PERSON}|{CARER}", squashed):
        return True
    given = [*filter(None, map(_given_name, values))]
    common = len(given) >= SHARE_OF_GIVEN_NAMES * len(values)
    return common and len(set(given)) >= (2 if written else FEWEST_GIVEN)


def _is_written_as_a_name(value: str) -> bool:
    """`Meyer, Anna` is, and so is `MEYER^ANNA`, as scanners write it."""
    words = re.sub("[,^]", " ", value).split()
    return 2 <= len(words) <= 5 and words[0][0].isupper() and words[-1][0].isupper()


def _given_name(value: str) -> str | None:
    words = words_of(value)
    if len(words) > 5 or PLACES.intersection(words[:1]):
        return None
    return next((word for word in words if word in GIVEN_NAMES), None)
