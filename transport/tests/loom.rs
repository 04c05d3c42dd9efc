//! The shm rings and their wake-up rule, under every interleaving and weak-memory outcome that loom
//! can find. A lost wake-up shows as a deadlock.

use std::sync::Arc;

use loom::sync::{Condvar, Mutex, atomic};
use loom::thread;

#[path = "../src/shm/ring.rs"]
mod ring;

const LINES: usize = 2;

/// An edge-triggered doorbell. A sleeper must not rely on it for ordering memory, but loom's mutex
/// does that, so it is touched only to ring and to sleep.
#[derive(Default)]
struct Bell(Mutex<bool>, Condvar);

struct Side {
    rings: ring::Rings<Arc<[atomic::AtomicU64]>, LINES>,
    ours: Arc<Bell>,
    theirs: Arc<Bell>,
}

fn pair() -> (Side, Side) {
    let memory = || (0..ring::words(LINES)).map(|_| atomic::AtomicU64::new(0)).collect::<Arc<_>>();
    let memory = [memory(), memory()];
    let bells = [Arc::<Bell>::default(), Arc::default()];
    let side = |us: usize| Side {
        rings: ring::Rings::new(memory[us].clone(), memory[1 - us].clone()),
        ours: bells[us].clone(),
        theirs: bells[1 - us].clone(),
    };
    (side(0), side(1))
}

impl Side {
    /// Tries, arms, tries once more, and sleeps: what a waiting thread does.
    fn block<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Option<(T, ring::Wake)>) -> T {
        loop {
            let done = attempt(self).or_else(|| {
                self.rings.arm();
                attempt(self)
            });
            if let Some((value, ring::Wake(wake))) = done {
                if wake {
                    *self.theirs.0.lock().unwrap() = true;
                    self.theirs.1.notify_one();
                }
                return value;
            }
            let mut rung = self.ours.0.lock().unwrap();
            while !std::mem::take(&mut *rung) {
                rung = self.ours.1.wait(rung).unwrap();
            }
        }
    }

    fn send(&mut self, message: &[u8]) {
        self.block(|side| side.rings.send(message).map(|wake| ((), wake)));
    }

    fn receive(&mut self) -> Vec<u8> {
        let mut message = [0; 112];
        let len = self.block(|side| side.rings.receive(&mut message).unwrap());
        message[..len].to_vec()
    }

    fn send_line(&mut self, message: [u8; 8]) {
        self.block(|side| side.rings.send_line(&[message; 7], 8).map(|wake| ((), wake)));
    }

    fn receive_line(&mut self) -> Vec<u8> {
        let mut line = [[0; 8]; 7];
        let len = self.block(|side| {
            let len = side.rings.peek_line(1, &mut line)?;
            Some((len, side.rings.take_line()))
        });
        line.as_flattened()[..len].to_vec()
    }
}

fn check(scenario: impl Fn(Side, Side) + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let (a, b) = pair();
        scenario(a, b);
    });
}

#[test]
fn a_message_of_two_lines_arrives_whole_and_wakes_the_sleeper() {
    check(|mut a, mut b| {
        let sender = thread::spawn(move || a.send(&[7; 57]));
        assert_eq!(b.receive(), [7; 57]);
        sender.join().unwrap();
    });
}

#[test]
fn a_full_ring_wakes_its_sender_and_overwrites_nothing_unread() {
    check(|mut a, mut b| {
        let sender = thread::spawn(move || (1..=3).for_each(|n| a.send(&[n])));
        (1..=3).for_each(|n| assert_eq!(b.receive(), [n]));
        sender.join().unwrap();
    });
}

#[test]
fn the_path_of_single_lines_shares_the_ring_and_its_rules() {
    check(|mut a, mut b| {
        let sender = thread::spawn(move || {
            a.send_line([1; 8]);
            a.send(&[2]);
            a.send_line([3; 8]);
        });
        assert_eq!(b.receive_line(), [1; 8]);
        assert_eq!(b.receive_line(), [2]);
        assert_eq!(b.receive(), [3; 8]);
        sender.join().unwrap();
    });
}

#[test]
fn a_reply_wakes_the_side_that_asked() {
    check(|mut a, mut b| {
        let echo = thread::spawn(move || {
            let message = b.receive();
            b.send(&message);
        });
        a.send(&[5]);
        assert_eq!(a.receive(), [5]);
        echo.join().unwrap();
    });
}
