"""A head's folder gets published, so prompts lie beside it. A folder that has them inside is migrated."""

import shutil
import subprocess

import pytest
from filelock import FileLock

from cluster.train.driver import training
from cluster.train.evaluation import scoring
from cluster.train.run import PRIVATE_PARTS, Folder, TrainingOutcome, write
from cluster.train.subject import Subject
from configs.errors import UserError
from tests.cluster.train.test_planning import begun, prepared


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def run(place, tmp_path):
    """A finished one. The tiny target stands in for its head."""
    with begun(place, tmp_path / "head"):
        folder = Folder(tmp_path / "head")
    assert not list(folder.root.iterdir())
    write(folder.outcome, TrainingOutcome(prepared(place, folder.root).plan.recipe, 27, 0, 100, [1.0], 0))
    shutil.copytree(place / "target", folder.root, dirs_exist_ok=True)
    return folder


def put_inside(folder, parts=PRIVATE_PARTS):
    for name in parts:
        (folder.private / name).rename(folder.root / name)
    if parts == PRIVATE_PARTS:
        shutil.rmtree(folder.private)


def contest(place, folder, *prompts):
    subject, work = (
        Subject.load(str(place / "fleet.yaml"), None),
        scoring.EvaluationOptions(None, 3, 8, 0, 1, 3),
    )
    return scoring.prepare(subject, [str(folder.root)], list(map(str, prompts)), work)


def test_prompts_lie_beside_the_head_where_neither_git_nor_other_users_see_them(run, tmp_path):
    assert {"held-out/sums.jsonl", "trained-on.txt", "work/prompts.jsonl"} <= files(run.private).keys()
    assert run.private.stat().st_mode & 0o077 == 0
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    seen = subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path, text=True)
    assert seen == "?? head/\n"


@pytest.mark.parametrize("parts", [PRIVATE_PARTS, ["work"]], ids=["whole", "cut short"])
def test_train_moves_prompts_out_of_a_heads_folder_and_loses_nothing(place, run, parts):
    before = files(run.root), files(run.private)
    put_inside(run, parts)
    again = prepared(place, run.root, steps=1)
    assert (run.root / "work").exists()  # A dry run stops here.
    assert training.train(again, None).losses == [1.0]
    assert (files(run.root), files(run.private)) == before


def test_evaluate_moves_them_too_and_finds_the_same_prompts(place, run):
    before = contest(place, run).workloads, files(run.root)
    put_inside(run)
    assert (contest(place, run).workloads, files(run.root)) == before
    assert contest(place, run, place / "sums.jsonl").trained_on == 27


def test_a_run_at_work_is_not_moved_and_is_read_where_it_lies(place, run, capsys):
    put_inside(run)
    with FileLock(run.root / "work" / "command.lock"):
        assert len(contest(place, run).workloads["sums"]) == 3
    assert "is at work" in capsys.readouterr().err
    assert not run.private.exists()


def test_what_a_deleted_head_left_is_not_taken_for_a_new_run(place, run):
    shutil.rmtree(run.root)
    with pytest.raises(UserError, match=r"head\.private is left from a run whose folder is gone"):
        prepared(place, run.root)


def test_another_folder_of_that_name_is_left_alone(place, tmp_path):
    (tmp_path / "head.private").mkdir()
    (tmp_path / "head.private" / "diary").touch()
    with pytest.raises(UserError, match=r"head\.private holds other files"):
        prepared(place, tmp_path / "head")


def test_a_head_that_was_parted_from_its_prompts_is_evaluated_with_a_warning(place, run, capsys):
    shutil.rmtree(run.private)
    assert contest(place, run, place / "sums.jsonl").trained_on == 0
    assert "keep head.private beside the head" in capsys.readouterr().err
