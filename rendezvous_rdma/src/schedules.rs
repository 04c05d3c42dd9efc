//! The schedules that are under way on this rank, and which of them have something to do.
//!
//! A schedule is code above this crate that sends and takes pieces. One that a caller waits for is run
//! by that caller. Any other is a [`Task`], which is kept here until the thread that drives runs it.

use std::collections::VecDeque;
use std::pin::Pin;

use slab::Slab;
use smallvec::SmallVec;
use tensorlane_base::{Rank, Result};

use crate::key::StepId;
use crate::request::{RequestId, ScheduleId};

/// Some ranks that a schedule has yet to hear from.
pub type Awaited = SmallVec<[Rank; 4]>;

/// A schedule that goes on in the background.
pub struct Task {
    pub id: ScheduleId,
    /// It ends when the work does.
    pub request: RequestId,
    /// It is polled with no lock held, whenever the schedule has news.
    pub work: Pin<Box<dyn Future<Output = Result<()>> + Send>>,
}

pub struct Schedule {
    pub step: StepId,
    has_news: bool,
    /// Its sends and reads that have ended since it last looked.
    pub finished: SmallVec<[RequestId; 4]>,
    /// The ranks to blame if it waits for long.
    pub late: Awaited,
    /// Whether it has released a piece whose sender waits for that, since it last sent its notices.
    pub owes_releases: bool,
    /// Its task, while that has nothing to do.
    parked: Option<Task>,
}

#[derive(Default)]
pub struct Schedules {
    all: Slab<Schedule>,
    runnable: VecDeque<Task>,
}

impl Schedules {
    #[inline]
    pub fn open(&mut self, step: StepId) -> ScheduleId {
        let finished = SmallVec::new();
        let late = Awaited::new();
        self.all.insert(Schedule {
            step,
            has_news: false,
            finished,
            late,
            owes_releases: false,
            parked: None,
        })
    }

    /// Its task must not be parked, and none of its requests may be left.
    #[inline]
    pub fn close(&mut self, id: ScheduleId) {
        self.all.remove(id);
    }

    #[inline]
    pub fn has_news(&self, id: ScheduleId) -> bool {
        self.all[id].has_news
    }

    /// The schedule, whose news the caller is about to take.
    #[inline]
    pub fn take_news(&mut self, id: ScheduleId) -> &mut Schedule {
        let schedule = &mut self.all[id];
        schedule.has_news = false;
        schedule
    }

    #[inline]
    pub fn get_mut(&mut self, id: ScheduleId) -> &mut Schedule {
        &mut self.all[id]
    }

    #[inline]
    pub fn wake(&mut self, id: ScheduleId) {
        let schedule = &mut self.all[id];
        schedule.has_news = true;
        if let Some(task) = schedule.parked.take() {
            self.runnable.push_back(task);
        }
    }

    /// Has every schedule look again, because a peer or a step has ended.
    pub fn wake_all(&mut self) {
        for (_, schedule) in &mut self.all {
            schedule.has_news = true;
            self.runnable.extend(schedule.parked.take());
        }
    }

    /// Keeps a task until its schedule has news.
    pub fn park(&mut self, task: Task) {
        match &mut self.all[task.id] {
            schedule if schedule.has_news => self.runnable.push_back(task),
            schedule => schedule.parked = Some(task),
        }
    }

    #[inline]
    pub fn next_runnable(&mut self) -> Option<Task> {
        self.runnable.pop_front()
    }

    /// The step that a schedule is part of.
    pub fn step_of(&self, id: ScheduleId) -> StepId {
        self.all[id].step
    }

    /// The ranks whose pieces a step's schedules are waiting for.
    pub fn late_in(&self, step: StepId) -> Vec<Rank> {
        let schedules = self.all.iter().filter(|(_, it)| it.step == step);
        schedules.flat_map(|(_, it)| it.late.iter().copied()).collect()
    }
}
