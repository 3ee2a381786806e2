"""No message shows a URL's secrets, and the rest of it stays."""

import pickle

import pytest

import shardinit
from shardinit.redaction import redacted


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://h/a.pt?sig=S&b=S: no. Is it 'x'?", "https://h/a.pt: no. Is it 'x'?"),
        ("url='https://h:8080/a@b#S'", "url='https://h:8080/a@b'"),
        ("https://h/my model.pt?sig=S is gone.", "https://h/my model.pt is gone."),
        ("ftp://me:S@S@h/a", "ftp://me:***@h/a"),
        ("s3://key:S/S#S@bucket/a", "s3://key:***@bucket/a"),
        ("https://S@h/a", "https://***@h/a"),
        ("https:/me:S@h/a?S", "https:/me:***@h/a"),
        ("zip://a.pt::https://me:S@h/a.zip?S", "zip://a.pt::https://me:***@h/a.zip"),
        ("hf://owner/name@main/a and abfs://box@account/a", None),
        ("job.yaml:4: 'a(?=b)#c' matches nothing. Did you mean 'a'?", None),
    ],
)
def test_secrets_go_and_the_rest_stays(text, shown):
    error = pickle.loads(pickle.dumps(shardinit.CheckpointError(text)))
    assert redacted(text) == str(error) == error.args[0] == (shown or text)


def test_the_secrets_of_a_known_url_also_go_where_they_stand_alone():
    url = "sftp://me:pass%21@h/a?v=1&sig=abcdefgh"
    assert redacted("1: pass! and abcdefgh fail", url) == "1: *** and *** fail"
