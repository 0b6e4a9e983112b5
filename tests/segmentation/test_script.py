"""Finding heard words in a text. Whisper's doubt is given."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from lhotse_ext.alignment.aligner import word_edges
from lhotse_ext.segmentation.listener import Word
from lhotse_ext.segmentation.script import Script


def matched(text, said, doubt=99, language="en", near=0):
    """The text's words that were found. Those that were not are in angle brackets, and a bar marks a jump."""
    edges = pairwise(word_edges(said, by_character=True))
    words = [Word(said[start:end], start, end, [0], None) for start, end in edges]
    heard = SimpleNamespace(transcript=SimpleNamespace(language=language), doubt=lambda *question: doubt)
    shown, place = "", None
    for word in Script(text).match(words, heard, near):
        is_jump = place and word.place and word.place.start != place.stop
        shown += "| " * bool(is_jump) + (word.text if word.place else f"<{word.text.strip()}> ")
        place = word.place
    return shown.strip()


@pytest.mark.parametrize(
    ("written", "said"),
    [
        (
            'The "forty-two line Bible" of about fourteen fifty-five, they say.',
            "the 42 line bible of about 1455 they say",
        ),
        ("It cost 1,200 pounds, said Mr. Gray.", "It cost twelve hundred pounds said mister Grey"),
        ("THREE SEVEN ONE ZERO NINE FIVE", "3710, 9, 5"),
        (
            "Woodblocks were cut\u2014and inked\u2014by the wood cutters.",
            "Wood blocks were cut and inked by the woodcutters",
        ),
        ("他说\uff1a「今天天气很好\u3002」", "他说今天天气很好"),
        ("Привет, как твои дела сегодня?", "привет как твои дела сегодня"),
    ],
)
def test_the_text_stays_as_written(written, said):
    assert matched(f"{'Some other words. ' * 500}{written} And so it goes on.", said) == written


TEXT = "Heading. The quick brown fox jumps over the lazy dog, and then it runs far away. " + "More follows. " * 30


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("The quick brown box jumps over the lazy", "The quick brown <box> jumps over the lazy"),
        ("The quick brown jumps over the lazy", "The quick <brown> <jumps> over the lazy"),
        ("The quick brown fox now jumps over the lazy", "The quick brown <fox> <now> <jumps> over the lazy"),
        ("A quick brown fox jumps over", "<A> quick brown fox jumps over"),
        ("Welcome to our show about the news", "<Welcome> <to> <our> <show> <about> <the> <news>"),
        ("The quick brown fox, as they say, jumps over the", "The quick brown fox <as> <they> <say,> jumps over the"),
        ("jumps over the lazy runs far away", "jumps over the lazy | runs far away."),
        ("it runs far away the quick brown fox", "it runs far away. | The quick brown fox"),
    ],
)
def test_words_that_differ_have_no_place(said, expected):
    assert matched(TEXT, said) == expected


@pytest.mark.parametrize("unsaid", ["1455 (or so),", "1455,[12]", "1455 (Mainz, vol. 2),", "1455, [00:14:05]"])
def test_words_in_brackets_beside_a_number_must_be_said_too(unsaid):
    found = matched(f"The Bible of about {unsaid} has never been surpassed.", "The Bible of about 1455 has never been")
    assert found.startswith("The Bible of about") and unsaid not in found


def test_a_number_in_brackets_may_be_said_in_words():
    written = "The Bible (of 1200) has never been"
    assert matched(written, "The Bible of twelve hundred has never been") == written


def test_what_whisper_has_only_misheard_stays():
    assert matched(TEXT, "A quick brown box jumps over the lazy bog", doubt=1) == TEXT[9:53]


def test_a_word_that_one_side_lacks_is_not_spelt_alike():
    assert "<" not in matched(TEXT, "The quick brown fox jumped over the lazy", doubt=4)
    assert "<and>" in matched(TEXT, "The quick brown fox and jumps over the lazy", doubt=4)
    assert "<lazy>" in matched(TEXT, "The quick brown fox jumps over lazy dog, and then it", doubt=4)


def test_a_repeated_passage_is_taken_where_the_reader_is():
    text = "Yes, we can do that! " + "Other words. " * 50 + "Yes, we can do that? "
    assert matched(text, "yes we can do that", near=100).endswith("?")
    assert matched(text, "yes", near=0) == "Yes," and matched(text, "yes", near=50) == "<yes>"
