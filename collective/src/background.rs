//! Calls that go on while the program does something else. The threads that drive the endpoint run them.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tensorlane_base::Result;
use tensorlane_rendezvous_rdma::{News, Schedule, ScheduleId};

use crate::member::Member;
use crate::session::next_turn;
use crate::turn::{Arguments, Results, Turn};

/// So many of a group's calls advance at once, which bounds their scratch memory. The rest wait in order.
/// The earliest that any member has not finished is therefore advancing on all that have started it.
const MOST_ACTIVE: usize = 8;

/// Which of a group's calls in the background may advance.
#[derive(Default)]
pub struct Admission {
    active: usize,
    waiting: VecDeque<ScheduleId>,
    /// How many have left `waiting`.
    admitted: usize,
}

/// A turn on a group, for one call in the background.
pub struct Background {
    member: Arc<Member>,
    admission: Arc<Mutex<Admission>>,
    schedule: Schedule,
    number: u64,
}

impl Background {
    pub(crate) fn new(
        member: Arc<Member>,
        admission: Arc<Mutex<Admission>>,
        schedule: Schedule,
        number: u64,
    ) -> Self {
        Self { member, admission, schedule, number }
    }

    /// Makes the call. The work that was started must await this, before it awaits anything else.
    pub fn perform(
        self,
        arguments: Arguments<'_, '_>,
    ) -> impl Future<Output = Result<Results>> + Send {
        Confined(Box::pin(async move {
            self.enter().await;
            let number = self.number.into();
            let Self { member, schedule, .. } = &self;
            let turn = Turn { member, schedule, number, wait: None, has_sent: false };
            let outcome = turn.perform(arguments).await.map_err(|error| member.poison(error));
            self.leave();
            outcome
        }))
    }

    async fn enter(&self) {
        let place = {
            let mut admission = self.admission.lock();
            if admission.active < MOST_ACTIVE {
                admission.active += 1;
                return;
            }
            admission.waiting.push_back(self.schedule.id());
            admission.admitted + admission.waiting.len()
        };
        loop {
            // Its news is cleared first, so that none is missed.
            self.schedule.look_at_requests(false, &mut News::default());
            if self.admission.lock().admitted >= place {
                return;
            }
            next_turn().await;
        }
    }

    fn leave(&self) {
        let mut admission = self.admission.lock();
        match admission.waiting.pop_front() {
            Some(next) => {
                admission.admitted += 1;
                // The lock keeps that one from ending before it has been woken.
                self.schedule.wake(next);
            }
            None => admission.active -= 1,
        }
    }
}

/// A future whose cells and counted pointers are shared with nothing outside it.
struct Confined<F>(Pin<Box<F>>);

// SAFETY: what it is given is `Send`, and it makes the rest itself and lets none of that out. So all that
// is not `Send` moves from thread to thread together.
unsafe impl<F> Send for Confined<F> {}

impl<F: Future> Future for Confined<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        self.0.as_mut().poll(context)
    }
}
