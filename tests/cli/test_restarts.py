"""Which ends of a script `--restarts` starts it again after. These scripts need no TensorFlow."""

import json
import signal
import textwrap

import psutil
import pytest

from oomguard._cli.main import main
from oomguard._cli.restarts import Death, death_of, tightened, why_not_restart
from oomguard._cli.supervisor import Exit
from oomguard._devices.host import HostMemory
from oomguard._integrations.restarts.folder import BackupFolder, State
from oomguard._integrations.restarts.growth import fatal_growth
from oomguard._integrations.restarts.notes import Notes, Orders
from tests.diagnosis.logs import BY_CAUSE, GIB, MIB
from tests.support.isolation import python

KILL = "os.kill(os.getpid(), signal.SIGKILL)"
ABORT = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.write(2, {!r}); os.abort()"


def run(folder, source):
    start = "import os, resource, signal, time\nprint('start', flush=True)\n"
    (folder / "a.py").write_text(start + textwrap.dedent(source))
    return python("-m", "oomguard", "run", "--restarts", "3", "a.py", cwd=folder)


@pytest.mark.parametrize(
    ("ending", "starts", "status"),
    [
        (KILL, 2, -signal.SIGKILL),
        (ABORT.format(BY_CAUSE["library-init"].encode()), 2, -signal.SIGABRT),
        ("bytearray(2**62)", 2, 1),
        (ABORT.format(b"Check failed: size > 0"), 1, -signal.SIGABRT),
        ("raise ValueError('OOM when allocating')", 1, 1),
        ("os.kill(os.getpid(), signal.SIGTERM)", 1, -signal.SIGTERM),
        ("raise SystemExit(75)", 1, 75),
    ],
    ids=["kill", "abort", "MemoryError", "other abort", "other error", "SIGTERM", "status"],
)
def test_only_a_lack_of_memory_restarts_and_not_twice_at_one_place(
    ending, starts, status, tmp_path
):
    done = run(tmp_path, ending)
    assert (done.stdout.count("start"), done.returncode) == (starts, status)
    assert ("died twice before any fit" in done.stderr) == (starts == 2)
    assert [path.name for path in tmp_path.iterdir()] == ["a.py"]


def test_a_dead_scripts_workers_do_not_keep_their_memory(tmp_path):
    source = f"""
        if not os.path.exists("worker"):
            if (worker := os.fork()) == 0:
                time.sleep(60)
                os._exit(0)
            print(worker, file=open("worker", "w"), flush=True)
            {KILL}
    """
    assert run(tmp_path, source).returncode == 0
    assert not psutil.pid_exists(int((tmp_path / "worker").read_text()))


def died(epoch, ending="host", **notes):
    return Death(ending, Notes(fit=1, epoch=epoch, **notes))


@pytest.mark.parametrize(
    ("death", "earlier", "words"),
    [
        (died(3), [died(2)], None),
        (died(2), [died(2)], "in epoch 2 of fit 1"),
        (died(2, "growth"), [died(2)], None),
        (died(5), [died(2), died(3)], "used up"),
        (died(2, obstacle="it cannot fit"), [], "cannot fit"),
    ],
)
def test_when_to_give_up(death, earlier, words):
    reason = why_not_restart(death, earlier, most=2)
    assert words in reason if words else reason is None


def test_a_script_that_succeeds_is_done_whatever_it_has_noted():
    assert death_of(Exit(0), Notes(ending="device")) is None


def test_only_a_death_on_the_device_tightens_the_plan():
    orders, on_host = Orders(parent=1, folder="", notebook=0), died(1, micro_batch_size=64)
    assert tightened(orders, [on_host], 3, 0.1) == orders
    tight = tightened(orders, [on_host, died(2, "device", micro_batch_size=32)], 2, 0.1)
    assert (tight.fatal_sizes, tight.may_restart) == (((1, 32),), False)
    assert tight.headroom == pytest.approx(0.28)


@pytest.mark.parametrize(
    ("held", "available", "is_fatal"),
    [([0, 500], 600, True), ([0, 500], 2000, False), ([0, 1], 9, False), ([500], 1, False)],
)
def test_growth_is_fatal_only_if_another_epoch_may_not_fit(held, available, is_fatal):
    host = HostMemory(total=8 * GIB, available=available * MIB)
    assert bool(fatal_growth([size * MIB for size in held], host)) == is_fatal


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").write_text("print('start')")
    return BackupFolder.of(".oomguard-backups", "a.py", [])


def back_up(folder, epoch):
    with folder.writing(1, State(model="m", data=None, epoch=epoch, has_weights=True)) as draft:
        (draft / "weights").write_text(str(epoch))


def test_another_script_or_other_arguments_get_another_folder(folder, tmp_path):
    def of(script, *arguments):
        return BackupFolder.of(".oomguard-backups", script, arguments).path

    (tmp_path / "b.py").write_text("print('start')")
    assert of("a.py") == of("./a.py") == folder.path
    others = [of("b.py"), of("a.py", "1", "2"), of("a.py", "1 2")]
    (tmp_path / "a.py").write_text("print('edited')")
    assert len({folder.path, of("a.py"), *others}) == 5


def test_only_a_whole_backup_replaces_the_last(folder):
    back_up(folder, 9)
    with pytest.raises(OSError), folder.writing(1, State(model="m", data=None, epoch=10)):
        raise OSError
    assert folder.latest(1)[1].epoch == 9
    back_up(folder, 10)
    assert [path.name for path in (folder.path / "fit-1").iterdir()] == ["epoch-10"]


def test_backups_outlast_a_failure_but_not_a_success_and_other_files_outlast_both(tmp_path):
    script, parent = tmp_path / "a.py", tmp_path / "my backups"
    script.write_text("import os; raise SystemExit(os.path.exists('broken'))")
    command = ["-m", "oomguard", "run", "--restarts", "1", "--backup-dir", parent, "a.py"]
    (tmp_path / "broken").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        back_up(folder := BackupFolder.of(str(parent), "a.py", []), 1)
    (parent / "notes.txt").touch()
    assert str(folder.path) in python(*command, cwd=tmp_path).stderr and folder.latest(1)
    (tmp_path / "broken").unlink()
    assert python(*command, cwd=tmp_path).returncode == 0
    assert [path.name for path in parent.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("change", "words"),
    [({"format": 3}, "found format 3"), ({"epoch": "3"}, "damaged"), (None, "damaged")],
)
def test_a_backup_that_cannot_be_read_is_refused_and_kept(change, words, folder):
    back_up(folder, 3)
    file = folder.latest(1)[0] / "state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change) if change else "{")
    with pytest.raises(ValueError, match=words), folder.claimed():
        pass
    assert file.exists()


def test_two_runs_of_one_command_do_not_share_a_folder(folder):
    with folder.claimed(), pytest.raises(ValueError, match="already running"), folder.claimed():
        pass


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["--restarts", "-1"], {}, "Received: -1"),
        (["--backup-dir", "b"], {}, "Add `--restarts"),
        (["--restarts", "1", "--backup-dir", "a.py"], {}, "Name another with --backup-dir"),
        (["--restarts", "1"], {"TF_CONFIG": "{}"}, "one process"),
    ],
)
@pytest.mark.usefixtures("folder")
def test_bad_input_is_refused(arguments, variables, words, monkeypatch, capfd):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["run", *arguments, "a.py"]) == 2
    assert words in capfd.readouterr().err
