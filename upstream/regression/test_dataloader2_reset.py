"""DataLoader2 must start a new epoch while a shuffle buffer holds things that cannot be pickled (#1161)."""

import io
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import unittest
from unittest import mock

from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService
from torchdata.dataloader2.graph import list_dps, set_graph_random_seed, traverse_dps
from torchdata.dataloader2.random import SeedGenerator
from torchdata.datapipes.iter import FileLister, IterableWrapper

WORKERS, EPOCHS, HEAD = 4, 3, 5
TIMEOUT_SECONDS = 180


def content(key):
    return f"image {key} ".encode() * 50


def write_shards(folder):
    for shard in range(2):
        with tarfile.open(os.path.join(folder, f"openimages{shard}.tar"), "w") as archive:
            for number in range(40):
                key = f"{shard}_{number}"
                member = tarfile.TarInfo(f"{key}.jpg")
                member.size = len(content(key))
                archive.addfile(member, io.BytesIO(content(key)))


def decode(sample):
    return os.path.basename(sample["__key__"]), sample[".jpg"].read()


def reported_pipeline(folder):
    samples = FileLister(folder, masks="openimages*.tar").open_files("rb").load_from_tar().webdataset()
    # `header` ends the epoch while the buffer is full of open tar members.
    return samples.shuffle(buffer_size=50).header(HEAD).map(decode)


def exit_when_a_worker_dies(workers, finished):
    """DataLoader2 would wait for ever on a dead worker."""
    multiprocessing.connection.wait([worker.sentinel for worker in workers])
    if not finished.is_set():
        for worker in workers:
            worker.kill()
        os._exit(1)


def run_epochs(folder, start_method):
    service = MultiProcessingReadingService(WORKERS, multiprocessing_context=start_method)
    loader: DataLoader2 = DataLoader2(reported_pipeline(folder), reading_service=service)
    epochs = [list(loader)]
    finished = threading.Event()
    arguments = (multiprocessing.active_children(), finished)
    threading.Thread(target=exit_when_a_worker_dies, args=arguments, daemon=True).start()
    epochs += [list(loader) for _ in range(EPOCHS - 1)]
    finished.set()
    loader.shutdown()
    print("intact samples:", [sum(data == content(key) for key, data in epoch) for epoch in epochs])


class TestResetWithOpenFiles(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = folder.name
        write_shards(self.folder)

    def check_epochs(self, start_method):
        # In a process of its own, which can be ended. Its output goes to a file: a worker could hold a pipe open.
        command = [sys.executable, os.path.abspath(__file__), "--run-epochs", self.folder, start_method]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
            try:
                status = f"exit status {process.wait(TIMEOUT_SECONDS)}"
            except subprocess.TimeoutExpired:
                status = "timed out"
            finally:
                if process.poll() is None:
                    if sys.platform == "win32":
                        process.kill()
                    else:
                        os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            log.seek(0)
            output = log.read()
        self.assertEqual(status, "exit status 0", output)
        self.assertIn(f"intact samples: {[WORKERS * HEAD] * EPOCHS}", output)

    @unittest.skipUnless(sys.platform == "linux", "forking is safe only on Linux")
    def test_epochs_with_fork(self):
        self.check_epochs("fork")

    def test_epochs_with_spawn(self):
        self.check_epochs("spawn")

    def test_graph_after_an_epoch(self):
        pipe = reported_pipeline(self.folder)
        self.assertEqual(len(list(pipe)), HEAD)
        names = [type(stage).__name__.replace("IterDataPipe", "") for stage in list_dps(traverse_dps(pipe))]
        expected = "Mapper Header Shuffler WebDataset TarArchiveLoader FileOpener FileLister IterableWrapper"
        self.assertEqual(names, expected.split())

    def test_same_seed_gives_the_same_order(self):
        pipe = reported_pipeline(self.folder)
        first, again, other = (list(set_graph_random_seed(pipe, SeedGenerator(seed))) for seed in (1, 1, 2))
        self.assertEqual(first, again)
        self.assertNotEqual(first, other)


class TestWalk(unittest.TestCase):
    def test_pipes_beside_and_behind_what_cannot_be_pickled(self):
        a, b, c = (IterableWrapper([n]) for n in range(3))
        pipe = IterableWrapper([(n for n in "ab"), a, {"web": b}.values(), lambda: c])
        self.assertEqual(list_dps(traverse_dps(pipe)), [pipe, a, b, c])

    def test_to_map_datapipe_is_not_serialized(self):
        source = IterableWrapper(range(4))
        pipe = source.to_map_datapipe(key_value_fn=decode)
        with mock.patch("torchdata.datapipes.iter.util.converter.dill", create=True) as dill:
            dill.dumps.return_value = b""
            self.assertEqual(list_dps(traverse_dps(pipe)), [pipe, source])
        dill.dumps.assert_not_called()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run-epochs"]:
        run_epochs(*sys.argv[2:])
    else:
        unittest.main()
