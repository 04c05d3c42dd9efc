"""What a sharded save that is killed leaves, as TensorFlow's own reader sees it."""

import itertools
import subprocess
import tempfile
from pathlib import Path

import harness
from harness import T0, T1, case, on, tf


@case
def tensorflow_reads_the_old_checkpoint_or_the_new_after_a_kill():
    with tempfile.TemporaryDirectory() as folder:
        prefix = f"{folder}/model"
        parts = [f"{folder}/parts/{task}" for task in (0, 1)]

        def saver(value):
            with tf.Graph().as_default() as graph:
                saves = [
                    on(
                        device,
                        tf.raw_ops.SaveV2,
                        prefix=part,
                        tensor_names=[device],
                        shape_and_slices=[""],
                        tensors=[value],
                    )
                    for device, part in zip([T0, T1], parts, strict=True)
                ]
                with tf.control_dependencies(saves):
                    merge = tf.raw_ops.MergeV2Checkpoints(
                        checkpoint_prefixes=parts, destination_prefix=prefix
                    )
                with tf.control_dependencies([merge]):
                    tf.constant(0, name="done")
            path = Path(folder, f"save_{value}.pb")
            path.write_bytes(graph.as_graph_def().SerializeToString())
            return [harness.BINARY, "run", path, "--fetch", "done"]

        def restore():
            reader = tf.train.load_checkpoint(prefix)
            return int(reader.get_tensor(T0)), int(reader.get_tensor(T1))

        old = saver(1)
        new = saver(2)
        seen = set()
        for nth in itertools.count(1):
            subprocess.run(old, check=True, capture_output=True)
            assert len(list(Path(folder).glob("model*"))) == 3 and restore() == (1, 1)
            kill = f"inject=linkat:signal=KILL:when={nth}"
            strace = ["strace", "-f", "-o", "/dev/null", "-e", "trace=linkat", "-e", kill]
            if subprocess.run([*strace, *new], check=False, capture_output=True).returncode == 0:
                break
            seen.add(restore())
        assert seen == {(1, 1), (2, 2)}, seen
