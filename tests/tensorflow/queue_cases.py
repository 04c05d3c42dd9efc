"""FIFO queues, and steps that wait on them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness import (
    T0,
    T1,
    Remote,
    case,
    eventually,
    fresh_key,
    on,
    raises,
    rand,
    same,
    tf,
    times_out,
    versus_local,
)


@versus_local
def batches_and_closing(s, d0, d1):
    queue = on(d1, tf.FIFOQueue, 10, [tf.float32, tf.string], shapes=[[2], []])
    s.run(queue.enqueue_many([rand(7, 2), [str(i) for i in range(7)]]))
    results = [s.run(it) for it in (queue.dequeue(), queue.dequeue_many(2), queue.dequeue_many(0))]
    s.run(queue.close())
    with raises(tf.errors.CancelledError, "closed"):
        s.run(queue.enqueue([rand(2), ""]))
    with raises(tf.errors.OutOfRangeError, "insufficient elements"):
        s.run(queue.dequeue_many(5))
    results += [s.run([queue.size(), queue.is_closed()]), s.run(queue.dequeue_up_to(5))]
    with raises(tf.errors.OutOfRangeError):
        s.run(queue.dequeue())
    return results


@versus_local
def batches_larger_than_the_queue(s, d0, d1):
    queue = on(d1, tf.FIFOQueue, 3, tf.int32, shapes=[[]])
    fill = queue.enqueue_many([np.arange(40)])
    batch = on(d0, tf.negative, queue.dequeue_many(10))
    with ThreadPoolExecutor() as pool:
        filling = pool.submit(s.run, fill)
        return [s.run(batch) for _ in range(4)], filling.result() is None


@versus_local
def queue_runner(s, d0, d1):
    counter = on(d0, tf.Variable, 0, dtype=tf.int64, use_resource=False)
    batch = on(d1, tf.train.batch, [counter.count_up_to(12)], 4, capacity=5)
    s.run(counter.initializer)
    coordinator = tf.train.Coordinator()
    threads = tf.train.start_queue_runners(s, coordinator)
    results = [s.run(batch) for _ in range(3)]
    with raises(tf.errors.OutOfRangeError):
        s.run(batch)
    coordinator.request_stop()
    coordinator.join(threads)
    return results


@case
def a_batch_that_times_out_gives_its_elements_back():
    for device in (T0, T1):
        queue = on(device, tf.FIFOQueue, 5, tf.int32, shapes=[[]])
        with Remote(isolate_session_state=True) as s:
            s.run(queue.enqueue_many([[1, 2]]))
            times_out(s, queue.dequeue_many(3))
            same(s.run(queue.dequeue_many(2)), np.int32([1, 2]))


@case
def sessions_share_a_named_queue_and_closing_cancels():
    queue = on(T1, tf.FIFOQueue, 1, tf.int32, shapes=[[]], shared_name=f"queue{fresh_key()}")
    fill = queue.enqueue_many([[1, 2, 3]])
    take = queue.dequeue()
    size = queue.size()
    close = queue.close(cancel_pending_enqueues=True)
    with Remote() as giver, Remote() as taker, ThreadPoolExecutor() as pool:
        filling = pool.submit(giver.run, fill)
        same(taker.run(take), 1)
        eventually(lambda: taker.run(size) == 1)
        taker.run(close)
        with raises(tf.errors.CancelledError, "closed"):
            filling.result()
        same(taker.run(take), 2)
