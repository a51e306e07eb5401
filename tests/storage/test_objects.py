"""The storage interface on a real MinIO, against botocore and against a local folder."""

import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from meshwright import InputError
from meshwright.errors import StorageFault
from meshwright.retries import storage_trouble_goes_to
from meshwright.storage import client, objects
from meshwright.storage.cache import local_folder
from meshwright.storage.files import (
    copy_tree,
    durable_file,
    files_under,
    place,
    read_ranges,
    remove_tree,
    replace_file,
)
from tests.support.program import free_port
from tests.support.store import KEY, SECRET, environment_for, relay_to

NAMES = ("a.txt", "deep/er/b c#%[é]*~.bin", "deep/c", "z")


@pytest.fixture(params=["disk", "store"])
def folder(request, tmp_path):
    return tmp_path if request.param == "disk" else place(request.getfixturevalue("bucket").url) / "some/folder"


def use(monkeypatch, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)


def test_a_disk_and_a_store_answer_alike(folder):
    source, content = folder / "source", random.Random(0).randbytes(3000)
    for name in NAMES:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(source / name, name.encode() + content)
    copy_tree(source, copy := folder / "source-copy")
    remove_tree(source)
    assert not source.exists()
    assert files_under(copy) == sorted(map(Path, NAMES))
    assert sorted(path.name for path in copy.iterdir()) == ["a.txt", "deep", "z"]
    assert [path.name for path in copy.glob("*.txt")] == ["a.txt"]
    kinds = [(path.is_file(), path.is_dir()) for path in (copy / "deep", copy / "z", copy / "dee")]
    assert kinds == [(False, True), (True, False), (False, False)]
    assert (copy / NAMES[1]).read_bytes() == NAMES[1].encode() + content
    assert read_ranges(copy / "z", [range(1, 9), range(0), range(2990, 3001)]) == [content[:8], b"", content[-11:]]
    with (copy / "z").open("rb") as file:
        file.seek(-5, os.SEEK_END)
        assert (file.read(), file.read(1), file.tell()) == (content[-5:], b"", 3001)
    with pytest.raises(FileNotFoundError):
        (copy / "absent").read_bytes()


@pytest.mark.slow
def test_a_listing_has_over_a_thousand_keys_and_no_folder_marks(bucket):
    names, folder = [f"{number:04d}" for number in range(1100)], place(bucket.url) / "many"
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: (folder / name).write_bytes(b"."), names))
    assert [path.name for path in folder.iterdir()] == list(map(str, files_under(folder))) == names
    remove_tree(folder)
    assert bucket.names() == []
    for key in ("marked/", "marked/sub/", "marked/sub/empty"):
        bucket.put(key, b"")
    assert files_under(place(bucket.url) / "marked") == [Path("sub/empty")]
    assert [path.name for path in (place(bucket.url) / "marked").iterdir()] == ["sub"]


def test_an_upload_in_parts_appears_whole_or_not_at_all(bucket, monkeypatch):
    monkeypatch.setattr(objects, "PART_BYTES", 5 * 2**20)
    folder, chunks = place(bucket.url) / "up", [random.Random(n).randbytes(2**20 + n) for n in range(12)]

    def upload(path, then=lambda: None):
        with durable_file(path) as file:
            for chunk in chunks:
                file.write(chunk)
            then()

    upload(folder / "whole")
    assert bucket.get("up/whole") == b"".join(chunks)
    assert (folder / "whole").stat().etag.endswith('-3"')
    for path in (folder / "cut", folder.with_name("up-other") / "cut"):
        with pytest.raises(ZeroDivisionError):
            upload(path, lambda: 1 / 0)
    assert bucket.names() == ["up/whole"]
    assert len(bucket.unfinished_uploads()) == 2
    folder.abort_uploads()
    assert bucket.unfinished_uploads() == ["up-other/cut"]


def test_one_of_many_conditional_puts_wins(bucket):
    path, seen = place(bucket.url) / "contested", None
    for turn in range(5):

        def put(number, turn=turn, seen=seen):
            try:
                return path.swap(f"{turn} {number}".encode(), seen), number
            except FileExistsError:
                return None

        with ThreadPoolExecutor(6) as threads:
            [(seen, winner)] = filter(None, threads.map(put, range(6)))
        assert bucket.get("contested") == f"{turn} {winner}".encode()


def test_a_conditional_put_whose_answer_is_lost_has_still_won(bucket, monkeypatch):
    faults = iter(["lose the answer"])
    with relay_to(bucket.server, fault=lambda *_: next(faults, None)) as relay:
        use(monkeypatch, relay.env)
        seen = (path := place(bucket.url) / "x").swap(b"first", None)
        path.swap(b"second", seen)
    assert [method for method, _ in relay.requests] == ["PUT", "PUT", "GET", "PUT"]


def test_passing_errors_are_retried_aloud_and_lasting_ones_end_in_a_fault(bucket, monkeypatch):
    monkeypatch.setattr(client, "_QUIET_RETRIES_S", 0.05)
    told = []
    with relay_to(bucket.server, fault=lambda *_: None if told else 503) as relay, storage_trouble_goes_to(told.append):
        use(monkeypatch, relay.env)
        (place(bucket.url) / "x").write_bytes(b"kept")
        assert told == [f"The store of {bucket.url}/x answered 503 SlowDown. Trying again."]
        assert bucket.get("x") == b"kept"
        monkeypatch.setattr(client, "PATIENCE_S", 0.1)
        use(monkeypatch, environment_for(f"http://127.0.0.1:{free_port()}"))
        with pytest.raises(StorageFault, match=r"does not answer \(Connection refused\). It has been tried"):
            (place(bucket.url) / "redirect").read_bytes()


def test_errors_name_their_cause_and_no_credential(bucket, monkeypatch):
    with pytest.raises(OSError, match="the bucket does not exist"):
        list(place("s3://no-such-bucket/x").iterdir())
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    with pytest.raises(PermissionError, match="403 SignatureDoesNotMatch; check the credentials") as caught:
        list(place(bucket.url).iterdir())
    assert caught.value.__suppress_context__
    assert KEY not in str(caught.value)
    for endpoint in ("127.0.0.1:9", f"http://{KEY}:{SECRET}@127.0.0.1:9"):
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
        with pytest.raises(InputError, match=r"^AWS_ENDPOINT_URL_S3 must be an address such as https://host:9000, "):
            place(bucket.url).exists()


def test_a_profile_gives_the_credentials(bucket, monkeypatch, tmp_path):
    (tmp_path / "keys").write_text(f"[lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    use(monkeypatch, {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys"), "AWS_PROFILE": "lab"})
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    (place(bucket.url) / "x").write_bytes(b"signed")
    assert bucket.get("x") == b"signed"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (f"s3://{KEY}:{SECRET}@bucket/run", "must not hold credentials"),
        (f"az://container/run?sv=1&sig={SECRET}", "must not hold credentials"),
        ("s3://", "names no bucket"),
        ("s3://bucket/a/../b", "has .. or a control"),
        ("ftp://host/run", "only those of s3://, gs:// and az://"),
    ],
)
def test_bad_urls_are_refused(url, message):
    with pytest.raises(InputError, match=message) as caught:
        place(url)
    assert SECRET not in str(caught.value)


def test_spellings_of_one_url_are_equal():
    assert {str(place(url)) for url in ("gs://b/a/", "GS://b//a", Path("gs://b/a"), "gs://b/./a")} == {"gs://b/a"}


def test_threads_that_come_at_once_import_and_open_it_once(bucket, monkeypatch):
    monkeypatch.setattr(client, "find_spec", lambda _: time.sleep(0.1) or True)
    with ThreadPoolExecutor(4) as threads:
        stores = list(threads.map(client.open_bucket, [bucket.url] * 4))
    assert len({*map(id, stores)}) == 1


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(InputError, match=r"pip install 'meshwright\[s3\]'"):
        place("s3://never-opened/x").exists()


def test_a_local_copy_is_fetched_once_and_follows_a_change(bucket, monkeypatch):
    for name in NAMES:
        bucket.put(f"m/{name}", name.encode())
    with relay_to(bucket.server) as relay:
        use(monkeypatch, relay.env)
        folder = place(bucket.url) / "m"
        assert files_under(local_folder(folder, ["*.txt"])) == [Path("a.txt")]
        assert files_under(local_folder(folder)) == sorted(map(Path, NAMES))
        assert sum(request == ("GET", f"/{bucket.name}/m/a.txt") for request in relay.requests) == 1
        bucket.put("m/a.txt", b"new")
        assert (local_folder(folder) / "a.txt").read_bytes() == b"new"
