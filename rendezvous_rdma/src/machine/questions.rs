//! Calls to other ranks over the cluster's link, which need no transport: questions for a [`Board`],
//! and aborting the job.

use foldhash::HashMap;
use tensorlane_base::{Error, ErrorKind, Rank, Result, ensure};

use super::board::{Board, MAX_VALUE, Question};
use super::circles::{Blockers, Stall};
use super::{Machine, Signal};
use crate::key::check_name;

type Answer = Result<Vec<u8>>;

pub struct Questions {
    pub board: Board,
    pub barriers_passed: u64,
    count: u64,
    /// The calls that someone waits on.
    open: HashMap<u64, Call>,
    /// Why the job is about to be aborted, or has been.
    pub doom: Option<Error>,
    is_aborted: bool,
}

struct Call {
    to: Rank,
    answer: Option<Answer>,
    /// If its answer depends on other ranks' programs.
    stall: Option<Stall>,
}

impl Questions {
    pub fn new(size: usize) -> Self {
        Self {
            board: Board::new(size),
            barriers_passed: 0,
            count: 0,
            open: HashMap::default(),
            doom: None,
            is_aborted: false,
        }
    }

    pub fn has_answer(&self, call: u64) -> bool {
        let is_over = |it: &Call| it.answer.is_some() || self.board.why_gone(it.to).is_some();
        self.open.get(&call).is_none_or(is_over)
    }

    /// Whom an open call waits for.
    pub(super) fn stall(&self, call: u64) -> Option<Stall> {
        self.open.get(&call)?.stall.clone()
    }

    pub fn handle_answer(&mut self, call: u64, answer: Answer) {
        self.open.entry(call).and_modify(|it| _ = it.answer.get_or_insert(answer));
    }

    /// Answers every open call that has no answer yet.
    pub(super) fn end_all(&mut self, error: &Error) {
        self.open
            .values_mut()
            .for_each(|it| _ = it.answer.get_or_insert_with(|| Err(error.clone())));
    }

    /// Ends a call, and gives its answer if it has had one.
    pub fn end(&mut self, call: u64) -> Option<Answer> {
        let Call { to, answer, .. } = self.open.remove(&call)?;
        let answer = answer.or_else(|| self.board.why_gone(to).cloned().map(Err))?;
        // A rank that heard of an abort sooner may have left because of it.
        Some(answer.map_err(|error| match &self.doom {
            Some(cause) if error.kind() == ErrorKind::Unavailable => cause.clone(),
            _ => error,
        }))
    }
}

impl Machine {
    /// Gives the number of the call, which must be [ended](Questions::end).
    pub fn ask(&mut self, to: Rank, question: Question) -> Result<u64> {
        self.check_rank(if let Question::Get(setter, _) = question { setter } else { to })?;
        if let Question::Set(key, _) | Question::Get(_, key) = &question {
            check_name(key)?;
        }
        let is_small = !matches!(&question, Question::Set(_, value) if value.len() > MAX_VALUE);
        ensure!(
            is_small,
            InvalidArgument,
            "a value is over {MAX_VALUE} bytes; send it as a tensor"
        );
        let stall = match &question {
            Question::Barrier(_) => Some(Stall::new("at a barrier", Blockers::Barrier)),
            Question::Get(setter, key) => {
                let what = format_args!("getting '{key:.80}' of rank {setter}");
                Some(Stall::new(what, Blockers::All(vec![*setter])))
            }
            _ => None,
        };
        Ok(self.call(to, stall, |call| Signal::Question(call, question)))
    }

    fn call(&mut self, to: Rank, stall: Option<Stall>, signal: impl FnOnce(u64) -> Signal) -> u64 {
        self.questions.count += 1;
        let call = self.questions.count;
        self.questions.open.insert(call, Call { to, answer: None, stall });
        self.signal(to, signal(call));
        call
    }

    /// Whether `rank` is known here to have gone. A transport may hear of it before the cluster does.
    pub fn has_lost(&self, rank: Rank) -> bool {
        let cause = self.peers[rank].cause.as_ref();
        self.questions.board.why_gone(rank).is_some()
            || cause.is_some_and(|it| it.kind() == ErrorKind::Unavailable)
    }

    pub fn give_up(&mut self, to: Rank, call: u64, question: Question) {
        self.signal(to, Signal::GivingUp(call, question));
    }

    pub(super) fn signal(&mut self, to: Rank, signal: Signal) {
        match to == self.config.rank {
            true => self.handle_signal(to, signal),
            false => self.signals.push_back((to, signal)),
        }
    }

    /// The first half of an abort: every rank learns the cause, and does nothing about it yet.
    /// Otherwise one that failed early could be taken for the cause by one that had not heard.
    pub fn warn_of_abort(&mut self, cause: &Error) -> Vec<u64> {
        let ranks = 0..self.config.size;
        ranks
            .map(|rank| self.call(rank, None, |call| Signal::Warning(call, cause.into())))
            .collect()
    }

    pub(super) fn handle_warning(&mut self, from: Rank, call: u64, cause: Error) {
        self.questions.doom.get_or_insert(cause);
        self.signal(from, Signal::Answer(call, Ok(Vec::new())));
    }

    /// The second half, once all have answered.
    pub fn abort(&mut self) {
        (0..self.config.size).for_each(|rank| self.signal(rank, Signal::Abort));
    }

    /// From now on every other rank counts as lost, for the cause that this one was warned of.
    pub(super) fn handle_abort(&mut self) {
        let Some(cause) = self.questions.doom.clone() else { return };
        if std::mem::replace(&mut self.questions.is_aborted, true) {
            return;
        }
        for rank in 0..self.config.size {
            self.with_board(|board| board.handle_down(rank, &cause));
            if rank != self.config.rank {
                self.lose(rank, cause.clone());
            }
        }
    }

    /// The cause of an abort comes before whatever follows from it.
    pub(super) fn first_cause(&self, error: Error) -> Error {
        self.questions.doom.clone().unwrap_or(error)
    }

    /// Applies `action` to the board, and sends the answers that come of it.
    pub(super) fn with_board(&mut self, action: impl FnOnce(&mut Board)) {
        action(&mut self.questions.board);
        for ((rank, call), answer) in std::mem::take(&mut self.questions.board.answers) {
            if rank == self.config.rank {
                self.questions.handle_answer(call, answer);
            } else {
                self.signals
                    .push_back((rank, Signal::Answer(call, answer.map_err(|it| (&it).into()))));
            }
        }
    }
}
