import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import inlier
from inlier.cli import training
from inlier.cli.arguments import build_parser
from inlier.subjects import SubjectStore, is_store


def make_typing_session(session, subject_names=("007", "7", "ann"), row_count=15):
    """Generate one session of keystroke rows, with a logger's counter columns."""
    rng = np.random.default_rng(session)
    centers = {"007": 0, "7": 30, "ann": 60, "twin": 60, "new": 90}
    rows = [
        [name, session, rep + 1, *rng.normal(centers[name], 1, 3).round(3)]
        for name in subject_names
        for rep in range(row_count)
    ]
    return pd.DataFrame(rows, columns=["user", "sessionIndex", "rep", "a", "b", "c"])


def write_csv(name, *tables):
    pd.concat(tables).to_csv(name, index=False)


def test_each_row_is_checked_against_the_subject_it_claims(cli):
    write_csv("enrol.csv", make_typing_session(1))
    genuine = make_typing_session(2)
    write_csv(
        "claims.csv",
        genuine,
        genuine.assign(user=np.roll(genuine["user"], 15)),
        make_typing_session(2, ["new"], 2),
    )
    assert "sessionIndex, rep" in cli("fit enrol.csv -o m --by user").err
    result = cli("predict m claims.csv --explain")
    accepted = np.array(result.column("prediction")) == "normal"
    assert accepted[:45].mean() > 0.8
    assert not accepted[45:].any()
    assert result.column("user")[::15] == ["007", "7", "ann", "ann", "007", "7", "new"]
    assert (result.rows[-1]["score"], result.rows[-1]["reasons"]) == ("", "subject is not enrolled")
    assert "not enrolled: 2 rows of 'new'" in result.err
    assert all(31 <= int(row) <= 45 for row in result.rows[45]["nearest"].split("; "))
    assert (
        inlier.load("m").predict(pd.read_csv("claims.csv", dtype={"user": str})) == 1
    ).tolist() == accepted.tolist()
    cli("fit enrol.csv -o by_hand --by user --ignore sessionIndex --ignore rep")
    assert cli("predict by_hand claims.csv --explain").out == result.out


def test_weak_enrollments_are_reported_and_bounded_by_accept_rate(cli):
    write_csv("enrol.csv", make_typing_session(1, ["7", "ann", "twin"]))
    assert "Weak enrollments (2): " in cli("fit enrol.csv -o m --by user").err
    info = json.loads(cli("info m --json").out)
    assert sorted(info["weak_subjects"]) == ["ann", "twin"]
    assert info["subjects"]["ann"]["far"] <= 0.05
    assert info["subjects"]["ann"]["reject_rate"] > 0.5
    cli("fit enrol.csv -o m --by user --reject-rate 0.05")
    info = json.loads(cli("info m --json").out)
    assert info["subjects"]["ann"]["far"] > 0.4 > info["subjects"]["7"]["far"]
    cli("fit enrol.csv -o m --by user --accept-rate 0.05")
    ann = json.loads(cli("info m --json").out)["subjects"]["ann"]
    assert ann["far"] < 0.07
    assert ann["reject_rate"] > 0.5


@pytest.mark.parametrize("options", ["", "--method knn", "--contamination 0.05"])
def test_an_update_equals_a_fresh_fit(cli, options):
    first = make_typing_session(1, ["ann"]).assign(hand="left")
    second = make_typing_session(2, ["ann"]).assign(hand="right")
    write_csv("first.csv", first)
    write_csv("second.csv", second.iloc[:, ::-1])
    write_csv("both.csv", first, second)
    write_csv("test.csv", make_typing_session(3).assign(hand="right"))
    cli(f"fit first.csv -o m {options}")
    assert "Added 15 rows" in cli("update m second.csv").err
    cli(f"fit both.csv -o fresh {options}")
    assert cli("predict m test.csv --explain").out == cli("predict fresh test.csv --explain").out


@pytest.mark.parametrize(
    ("name", "options", "replace"),
    [
        ("m", "", False),
        ("m.db", "", True),
        ("m", "--accept-rate 0.1", True),
        ("m.db", "--method ocsvm", False),
    ],
)
def test_update_preserves_other_subjects_and_relearn_equals_a_fresh_fit(cli, name, options, replace):
    first = make_typing_session(1, row_count=8)
    second = make_typing_session(2, ["ann", "new"], 8)
    write_csv("first.csv", first)
    write_csv("second.csv", second)
    write_csv("both.csv", first[first["user"] != "ann"] if replace else first, second)
    write_csv("test.csv", make_typing_session(3, ["7", "ann", "new"]))
    cli(f"fit first.csv -o {name} --by user {options}")
    before = cli(f"predict {name} test.csv --explain").rows
    assert "Newly enrolled: new" in cli(f"update {name} second.csv" + " --replace" * replace).err
    if replace:  # erasing rows refits every subject
        cli(f"fit both.csv -o refitted --by user {options}")
        assert cli(f"predict {name} test.csv").out == cli("predict refitted test.csv").out
    else:
        assert cli(f"predict {name} test.csv --explain").rows[:15] == before[:15]
    assert "Refitted the statistics" in cli(f"update {name} --relearn").err
    cli(f"fit both.csv -o fresh --by user {options}")
    assert cli(f"predict {name} test.csv").out == cli("predict fresh test.csv").out
    actual, expected = (json.loads(cli(f"info {entry} --json").out)["subjects"] for entry in (name, "fresh"))
    assert actual == expected


@pytest.mark.parametrize("name", ["m", "m.db"])
def test_a_removed_subject_leaves_nothing_in_the_file(cli, name):
    table = make_typing_session(1, ["007", "7", "ann", "new"], 4)
    write_csv(
        "enrol.csv", table.assign(device=table["user"] + "-phone").replace({"user": {"ann": "annabel"}})
    )
    cli(f"fit enrol.csv -o {name} --by user")
    before = cli(f"predict {name} enrol.csv").rows
    assert "'Annabel' is not enrolled, but 'annabel' is" in cli(f"remove {name} 7 Annabel", 2).err
    cli(f"remove {name} new -o other")
    assert cli(f"predict {name} enrol.csv").rows == before
    assert "Refitted" in cli(f"remove {name} annabel").err
    after = cli(f"predict {name} enrol.csv")
    assert after.column("prediction") == ["normal"] * 8 + ["anomaly"] * 4 + ["normal"] * 4
    assert "not enrolled: 4 rows of 'annabel'" in after.err
    traces = [
        b"annabel",
        b"ann-phone",
        *(cell.tobytes() for cell in table[["a", "b", "c"]].to_numpy()[8:12].flat),
    ]
    assert not any(trace in file.read_bytes() for file in Path().glob(f"{name}*") for trace in traces)


def test_a_store_converts_to_and_from_a_model_file(cli):
    write_csv("enrol.csv", make_typing_session(1, row_count=4))
    write_csv("test.csv", make_typing_session(2))
    cli("fit enrol.csv -o m --by user")
    cli("update m -o s.db")
    cli("update s.db -o back")
    SubjectStore.from_model(inlier.load("m"), "by_hand").close()
    assert [is_store(name) for name in ("m", "s.db", "back")] == [False, True, False]
    assert (
        len({cli(f"predict {name} test.csv --explain").out for name in ("m", "s.db", "back", "by_hand")}) == 1
    )
    assert (
        cli("predict s.db test.csv --reject-rate 0.5").out == cli("predict m test.csv --reject-rate 0.5").out
    )
    assert "needs --by" in cli("fit benign.csv -o s.db", 2).err


def test_a_store_from_python_takes_claims_in_a_column_called_subject(cli):
    table = make_typing_session(1, ["007", "7", "ann", "new"], 4)
    SubjectStore("s").fit(table[["a", "b", "c"]], np.arange(16) // 4).close()
    write_csv("claims.csv", table.assign(subject=np.arange(16) // 4))
    cli("remove s 3")
    assert cli("predict s claims.csv").column("prediction") == ["normal"] * 12 + ["anomaly"] * 4
    assert "2 of the remaining subjects have no threshold" in cli("remove s 2").err


def test_a_claim_matches_its_subject_exactly(cli):
    table = make_typing_session(1, ["007", "ann", "new"]).replace({"user": {"ann": "Bob", "new": "admin"}})
    write_csv("enrol.csv", table)
    write_csv("claims.csv", table[::15].assign(user=["+7.0", "BOB.", "\uff41\uff44\uff4d\uff49\uff4e"]))
    cli("fit enrol.csv -o m --by user")
    result = cli("predict m claims.csv --explain")
    assert result.column("prediction") == ["anomaly"] * 3
    assert result.column("reasons") == [
        f"subject is not enrolled, but {name!r} is" for name in ("007", "Bob", "admin")
    ]
    assert "'BOB.' is not enrolled, but 'Bob' is" in result.err


@pytest.mark.parametrize("options", ["", "--method knn"])
def test_a_claim_that_lacks_values_is_rejected_with_that_reason(cli, options):
    write_csv("enrol.csv", make_typing_session(1))
    write_csv("claims.csv", make_typing_session(2).assign(a=None, c=None))
    cli(f"fit enrol.csv -o m --by user {options}")
    result = cli("predict m claims.csv --explain")
    predictions = {(row["prediction"], row["score"], row["reasons"]) for row in result.rows}
    assert predictions == {("anomaly", "", "claim lacks values that the enrolment had: a, c")}
    assert "lacking values that the enrolment had: 45 rows" in result.err


def test_an_update_takes_no_row_that_is_marked_as_an_anomaly(cli):
    cli("fit benign.csv -o m")
    before = Path("m").read_bytes()
    assert "looks like a label" in cli("update m new.csv", 2).err
    assert "Added 80 rows" in cli("update m new.csv --label diagnosis --normal benign -o other").err
    assert Path("m").read_bytes() == before
    cli("fit new.csv -o labelled --label diagnosis --normal benign")
    assert "Added 357 rows" in cli("update labelled biopsies.csv").err


@pytest.mark.parametrize(("name", "output"), [("m", []), ("m", ["-o", "m"]), ("m.db", [])])
def test_concurrent_updates_are_both_applied(cli, name, output):
    write_csv("enrol.csv", make_typing_session(1, row_count=4))
    cli(f"fit enrol.csv -o {name} --by user")
    commands = []
    for subject in "twin", "new":
        write_csv(f"{subject}.csv", make_typing_session(2, [subject], 4))
        commands.append(build_parser().parse_args(["update", name, f"{subject}.csv", *output]))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(training.run_update, commands))
    assert json.loads(cli(f"info {name} --json").out)["subjects"].keys() >= {"twin", "new"}


def test_invalid_updates_are_rejected(cli):
    cli("fit benign.csv -o svm --method ocsvm")
    assert "cannot be updated" in cli("update svm confirmed.csv", 2).err
    cli("fit benign.csv -o m")
    assert "without --by" in cli("update m confirmed.csv --replace", 2).err
    cli("fit wines.csv -o wines --by cultivar --method knn")
    Path("more.csv").write_text(Path("wines.csv").read_text().replace(",A,", ",a,"))
    assert "'a' is not enrolled, but 'A' is" in cli("update wines more.csv", 2).err


def test_undersized_enrollment_rejects_all_claims_with_a_message(cli):
    Path("few.csv").write_text("user,x\na,1.5\na,2.5\na,2.1\na,1.9\na,2.2\nb,7.5\n")
    assert "accepting no one (1): b" in cli("fit few.csv -o m --by user").err
    result = cli("predict m few.csv --explain")
    assert result.column("prediction") == ["normal"] * 5 + ["anomaly"]
    assert "too small" in result.rows[-1]["reasons"] and "too small" in result.err


def test_evaluating_subjects_keeps_impostors_out_of_the_cohort(cli):
    write_csv("enrol.csv", make_typing_session(1, ["007", "7", "ann", "new"], 6))
    result = json.loads(cli("evaluate enrol.csv --by user --train-first 4 --json").out)
    assert "subjects left out of the model as impostors" in result["protocol"]
    assert len(result["results"][0]["subjects"]) == 4


def test_identify_names_the_subject_of_each_row(cli):
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 5, (7, 16))
    people = pd.DataFrame(centers[:6].repeat(4, axis=0) + rng.normal(size=(24, 16))).add_prefix("x")
    people.assign(user=np.repeat(list("abcdef"), 4)).to_csv("people.csv", index=False)
    queries = pd.DataFrame(centers[[4, 6]] + rng.normal(size=(2, 16))).add_prefix("x")
    queries.to_csv("unclaimed.csv", index=False)
    queries.assign(user="a").to_csv("claimed.csv", index=False)
    cli("fit people.csv --by user --accept-rate 0.01 -o people.db")
    for name in "unclaimed.csv", "claimed.csv":
        result = cli(f"predict people.db {name} --identify --explain")
        assert result.column("user") == ["e", ""]
        assert result.column("prediction") == ["normal", "anomaly"]
        assert result.column("reasons") == ["", "no enrolled subject matches"]
    assert "--fdr" in cli("predict people.db claimed.csv --identify --fdr 0.1", 2).err
    cli("fit unclaimed.csv -o detector.inlier")
    assert "--by" in cli("predict detector.inlier claimed.csv --identify", 2).err
