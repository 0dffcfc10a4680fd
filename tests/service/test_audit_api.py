"""An audit through the client, over plain HTTP and as a command."""

import io
import json

import httpx
import numpy as np
import pandas as pd
import pytest

import typicality
from typicality_service.cli import main


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Texts on two topics. Row 7 has the wrong label, row 200 repeats row 0, and test row 0 repeats row 5."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(letters) for letters in rng.choice(list("abcdefghijklmnop"), (60, 6))])
    texts = [" ".join(rng.choice(words[row % 2 :: 2], 14)) for row in range(210)]
    labels = [["even", "odd"][row % 2] for row in range(201)]
    labels[7] = "even"
    directory = tmp_path_factory.mktemp("audit")
    pd.DataFrame({"text": [*texts[:200], texts[0]], "kind": labels}).to_csv(
        directory / "train.csv", index=False
    )
    pd.DataFrame({"text": [texts[5], *texts[201:]]}).to_csv(directory / "test.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def client(service, files):
    with service.client(cache=files / "cache") as client:
        client.build(files / "train.csv", "kind", name="audited", encoder="tfidf")
        yield client


def test_client_gives_the_findings_of_a_local_audit(client, files):
    local_index = typicality.build(files / "train.csv", "kind", encoder="tfidf")
    expected = pd.DataFrame(typicality.audit_index(local_index, files / "test.csv").get_findings())
    actual = pd.DataFrame(client.audit_index(client.index("audited"), files / "test.csv").get_findings())
    pd.testing.assert_frame_equal(actual, expected)
    assert actual["row"].tolist() == [7, 0, 200, 5]
    assert actual["text"].tolist() == pd.read_csv(files / "train.csv")["text"][[7, 0, 200, 5]].tolist()


def test_routes_list_and_export_each_finding(client, service, files):
    with httpx.Client(base_url=f"{service.url}/v1", timeout=120) as http:
        upload = http.post("/uploads?format=csv", content=(files / "test.csv").read_bytes()).json()
        job = http.post("/builds", json={"data": upload["id"], "base": "audited", "append": False}).json()
        client.wait(job)

        def get_audit(path="", **params):
            return http.get(f"/indexes/audited/audit{path}", params={"placement": job["id"], **params})

        assert get_audit().json()["counts"] == {
            "label_errors": 1, "duplicates": 2, "conflicts": 0, "outliers": 0, "leakage": 1
        }  # fmt: skip
        (error,) = get_audit("/findings/label_errors").json()["items"]
        assert (error["row"], error["label"], error["suggested_label"]) == (7, "even", "odd")
        assert {"text", "x", "y", "score"} <= error.keys()
        page = get_audit("/findings/duplicates", offset=1, limit=5).json()
        assert (page["total"], [(item["row"], item["group"]) for item in page["items"]]) == (2, [(200, 0)])
        exported = pd.read_csv(io.BytesIO(get_audit("/export", finding="leakage").content))
        assert exported[["row", "test_row"]].to_numpy().tolist() == [[5, 0]]
        assert len(np.load(io.BytesIO(get_audit("/keep").content))) == 198

        build_job = client.submit(files / "train.csv", "kind", encoder="tfidf")
        assert get_audit(placement=build_job["id"]).status_code == 422
        assert get_audit(placement="0" * 24).status_code == 404
        assert get_audit(probabilities=upload["id"]).status_code == 422
        assert get_audit(losses="absent.npy").status_code in (404, 422)


def test_command_exits_with_3_if_a_limit_is_exceeded(client, service, files, tmp_path, capsys):
    def run_audit(*arguments):
        return main(["audit", "audited", "--server", service.url, *map(str, arguments)])

    test_flags = ["--test", files / "test.csv"]
    assert run_audit(*test_flags, "--max-leakage=0.1", "--keep", tmp_path / "keep.npy") == 0
    assert "1 of 10 test rows" in capsys.readouterr().out
    assert len(np.load(tmp_path / "keep.npy")) == 198
    assert run_audit(*test_flags, "--max-leakage=0", "--json", "--findings", tmp_path / "findings.csv") == 3
    captured = capsys.readouterr()
    assert json.loads(captured.out)["exceeded"] == ["leakage"]
    assert "0.1 exceeds --max-leakage 0" in captured.err
    assert len(pd.read_csv(tmp_path / "findings.csv")) == 4
    assert run_audit("--max-leakage=0") == 1
    assert "--max-leakage needs --test" in capsys.readouterr().err
