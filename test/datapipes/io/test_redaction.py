import pytest

from support.errors import all_text_of
from torchdata.datapipes._io.redaction import Redaction, shown, shown_key


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("https://token@host/a", "https://host/a"),
        *[(f"https://me:p{odd}w@host:80/a", "https://host:80/a") for odd in ("@", "/", "?", "#", " ", ":")],
        ("https://host?mail=a@b&sig=1", "https://host?..."),
        ("https://[::1]:80/a@2x.png#token", "https://[::1]:80/a@2x.png?..."),
        ("zip://a::ftp://me:pw@host/a.zip", "zip://a::ftp://host/a.zip"),
        ("local/what?.txt", "local/what?.txt"),
    ],
)
def test_shown(name, expected):
    assert shown(name) == expected


def test_an_error_with_nothing_to_hide_passes_unchanged():
    error = FileNotFoundError(2, "No such file", "a")
    with pytest.raises(FileNotFoundError) as caught, Redaction("sftp://me:SECRET@host/a"):
        raise error
    assert caught.value is error


@pytest.mark.parametrize("text", ["login SECRET/1", "GET /b?sig=SECRET", "token SECRET-2", "key=SECRET%203"])
def test_secrets_are_removed_in_any_spelling(text):
    options = {"headers": {"Authorization": "Bearer SECRET-2"}, "key": "SECRET 3"}
    with pytest.raises(UnicodeError) as caught, Redaction("sftp://me:SECRET%2F1@host/a", options):
        raise UnicodeEncodeError("ascii", "x", 0, 1, text)
    assert "SECRET" not in all_text_of(caught.value)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("https:/host/a.tar?sig=SECRET/001", "https://host/a.tar?.../001"),
        ("https:/me:SECRET@host/a.tar?sig=SE/CR/ET&next=1/001.jpg", "https://host/a.tar?.../001.jpg"),
        ("simplecache::https:/host/a.tar?sig=SECRET/001", "simplecache::https://host/a.tar?.../001"),
        ("https://host/a.jpg?sig=SE/CRET", "https://host/a.jpg?..."),
        *[(same, same) for same in ("https:/host/a.tar/001", "data/what?.tar/a=b", "C:/a?b/c", 7, None)],
    ],
)
def test_shown_key(key, expected):
    assert shown_key(key) == expected
