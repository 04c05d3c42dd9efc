//! All the rails to one peer: which to try, when to try them again, and when to give up.
//!
//! The lower rank decides. A rail that fails is destroyed at both ends and tried again after a pause,
//! for as long as the connection lasts. Rails of a higher [tier](super::plan::Pairing::tier) are tried
//! while none of a lower one works, and are given up as soon as one does.

use std::time::Duration;

use tensorlane_base::{Error, ErrorKind, Result, ensure, error};
use tensorlane_transport::Event;

use super::address::{RailNews, RailSignal};
use super::device::RailId;
use super::plan::CROSSED;
use super::rail::{QueuePairs, Rail};
use super::shared::{Progress, Shared};

/// How often a connection is told of the time while it needs a rail, and while it only lacks some.
pub const QUICK_TICK: Duration = Duration::from_millis(100);
pub const SLOW_TICK: Duration = Duration::from_secs(1);

/// The longest pause before a rail is tried again: with no other working, after it has worked itself,
/// and if it never has or has not for a long time.
const URGENT_PAUSE: Duration = Duration::from_millis(500);
const SHORT_PAUSE: Duration = Duration::from_secs(1);
const LONG_PAUSE: Duration = Duration::from_secs(16);
/// The pause for a rail that keeps failing although its probes pass, and so stalls the others each time.
/// It is also that for ports which both work, and are just not joined to each other.
const LONGEST_PAUSE: Duration = Duration::from_secs(64);
/// So many failures in a row make a long time.
const MANY_FAILURES: usize = 120;
/// The next tier is tried beside a rail whose probe has taken this long, which allows for two losses.
const SLOW_PROBE: Duration = Duration::from_millis(1200);

#[derive(Default)]
pub struct Rails {
    pub all: Vec<Rail>,
    /// Those that are destroyed, with completions still to come.
    pub draining: Vec<QueuePairs>,
    /// A queue pair could not be destroyed, so it may still read and write memory.
    pub has_stuck_qp: bool,
    /// For each port of either end that has no partner, a line that says so.
    unpaired: Vec<String>,
    /// For how long none has worked.
    down_for: Duration,
}

impl Rails {
    pub fn new(all: Vec<Rail>, unpaired: Vec<String>) -> Self {
        Self { all, unpaired, ..Self::default() }
    }

    fn is_leader(&self, shared: &Shared) -> bool {
        self.all.first().is_some_and(|rail| shared.rank < rail.peer)
    }

    /// The lowest tier that has a working rail.
    fn working_tier(&self) -> Option<usize> {
        self.all.iter().find(|rail| rail.is_working()).map(|rail| rail.tier)
    }

    /// The highest tier that should be tried.
    fn reach(&self) -> usize {
        let hopeful = self.all.iter().find(|it| it.history.failures < 2 && !it.history.was_slow);
        self.working_tier().or(hopeful.map(|rail| rail.tier)).unwrap_or(usize::MAX)
    }

    /// The queue pairs that have this id, which are those of the rail at `index` or are draining.
    #[inline]
    pub fn queue_pairs(&mut self, index: usize, id: RailId) -> Option<&mut QueuePairs> {
        let present = self.all[index].qps.as_mut().filter(|it| it.id == id);
        present.or_else(|| self.draining.iter_mut().find(|it| it.id == id))
    }

    /// Whether the rail at `index` still has this id.
    #[inline]
    pub fn is_present(&self, index: usize, id: RailId) -> bool {
        self.all[index].qps.as_ref().is_some_and(|it| it.id == id)
    }

    /// Begins and ends the attempts that are due. An error means that no rail is going to work.
    pub fn review(&mut self, shared: &mut Shared) -> Result<()> {
        let working_tier = self.working_tier();
        if working_tier.is_some() {
            self.down_for = Duration::ZERO;
        } else {
            self.check_hope(shared)?;
        }
        let reach = self.reach();
        for index in 0..self.all.len() {
            self.report_if_left_out(shared, index, working_tier);
            if !self.is_leader(shared) {
                continue;
            }
            let rail = &mut self.all[index];
            if working_tier.is_none() {
                rail.history.pause = rail.history.pause.min(URGENT_PAUSE);
            }
            if rail.qps.is_none() && rail.tier <= reach && rail.history.pause.is_zero() {
                rail.attempt = rail.attempt.wrapping_add(1);
                rail.begin(shared, rail.paths[rail.path][0].gid, None);
            } else if rail.qps.is_some() && working_tier.is_some_and(|tier| rail.tier > tier) {
                rail.signal(shared, RailNews::Down(None));
                self.destroy(shared, index);
            }
        }
        Ok(())
    }

    fn check_hope(&self, shared: &Shared) -> Result<()> {
        let mut first_tier = self.all.iter().take_while(|rail| rail.tier == self.all[0].tier);
        if let Some(limit) = self.all.first().and_then(|rail| rail.history.limit.clone())
            && first_tier.all(|rail| rail.history.limit.is_some())
        {
            return Err(limit);
        }
        let have_all_failed = self.all.iter().all(|rail| rail.history.failures >= rail.paths.len());
        let is_hopeless =
            self.is_leader(shared) && have_all_failed && self.down_for >= shared.link_timeout;
        ensure!(!is_hopeless, Unavailable, "{}", self.failures().join("; "));
        Ok(())
    }

    /// Tells the user of a rail that has never worked, once others like it do.
    fn report_if_left_out(&mut self, shared: &mut Shared, index: usize, tier: Option<usize>) {
        let rail = &mut self.all[index];
        let history = &mut rail.history;
        if let Some(why) = &history.why
            && tier == Some(rail.tier)
            && (history.failures >= 3 || history.was_slow)
            && !std::mem::replace(&mut history.is_reported, true)
        {
            shared.counters.rail_failures += 1;
            let how = format!("a rail is left out: {why}");
            shared.events.push_back(Event::Changed { peer: rail.peer, how });
        }
    }

    /// How soon [`handle_tick`](Self::handle_tick) is needed, if it is.
    pub fn tick(&self, shared: &Shared) -> Option<Duration> {
        let Some(tier) = self.working_tier() else {
            return (!self.all.is_empty()).then_some(QUICK_TICK);
        };
        let lacking = self.all.iter().filter(|rail| rail.tier <= tier && !rail.is_working());
        let tick = |rail: &Rail| match rail.qps {
            None if self.is_leader(shared) && rail.history.pause < SLOW_TICK => Some(QUICK_TICK),
            None => self.is_leader(shared).then_some(SLOW_TICK),
            Some(_) => Some(SLOW_TICK),
        };
        lacking.filter_map(tick).min()
    }

    pub fn handle_tick(&mut self, tick: Duration) {
        self.down_for += tick;
        for rail in &mut self.all {
            rail.history.pause = rail.history.pause.saturating_sub(tick);
            if rail.is_probing() {
                rail.history.probing_for += tick;
                rail.history.was_slow |= rail.history.probing_for >= SLOW_PROBE;
            }
        }
    }

    /// An error means that the peer has broken the protocol.
    pub fn handle_signal(&mut self, shared: &mut Shared, bytes: &[u8]) -> Result<()> {
        let RailSignal { rail: index, attempt, news } = RailSignal::parse(bytes)?;
        let is_leader = self.is_leader(shared);
        let rail = self.all.get_mut(index).ok_or_else(|| error!(Internal, "it names no rail"))?;
        match news {
            RailNews::Offer(remote, gid) => {
                ensure!(
                    !is_leader && rail.qps.is_none(),
                    Internal,
                    "it offered a rail out of turn"
                );
                rail.attempt = attempt;
                rail.path = rail.paths.iter().position(|it| it[0].gid == gid).unwrap_or(0);
                rail.begin(shared, gid, Some(remote));
            }
            RailNews::Down(why) if !is_leader || attempt == rail.attempt => {
                let is_known = attempt == rail.attempt && rail.qps.is_none();
                match why {
                    Some(why) if !is_known => {
                        let why = format!("rank {} reports: {why}", rail.peer);
                        self.note_failure(shared, index, why);
                    }
                    _ => self.destroy(shared, index),
                }
            }
            // It crossed with our own `Down`.
            _ if attempt != rail.attempt => {}
            news => match rail.handle_news(shared, news) {
                Ok(()) => self.note_if_working(shared, index),
                Err(error) => self.fail(shared, index, error),
            },
        }
        Ok(())
    }

    pub fn handle_progress(&mut self, shared: &mut Shared, index: usize, result: Result<Progress>) {
        if let Err(error) = result.and_then(|it| self.all[index].handle_progress(shared, it)) {
            self.fail(shared, index, error);
        }
    }

    /// The last probe of the rail at `index` has completed.
    pub fn handle_probed(&mut self, shared: &mut Shared, index: usize) {
        self.all[index].handle_probed(shared);
        self.note_if_working(shared, index);
    }

    fn note_if_working(&mut self, shared: &mut Shared, index: usize) {
        let rail = &mut self.all[index];
        if !rail.is_working() {
            return;
        }
        let past = std::mem::take(&mut rail.history);
        let is_relapse = past.is_reported && past.failures == 0 && !past.was_slow;
        rail.history.relapses = if is_relapse { past.relapses + 1 } else { 0 };
        rail.history.has_worked = true;
        if past.is_reported {
            shared.counters.rail_recoveries += 1;
            let how = format!("the rail from {} works again", rail.name(shared));
            shared.events.push_back(Event::Changed { peer: rail.peer, how });
        }
    }

    /// Moves the traffic off a port that has lost its link, if it has anywhere to go. Otherwise the
    /// retries decide, since the link may be back before they end.
    pub fn handle_port_down(&mut self, shared: &mut Shared, device: usize) {
        let has_other = self.all.iter().any(|rail| rail.device != device && rail.is_working());
        for index in 0..self.all.len() {
            if has_other && self.all[index].device == device {
                self.fail(shared, index, error!(Unavailable, "the port went down"));
            }
        }
    }

    /// Ends the present attempt of the rail at `index`, if it has one, and tells the peer.
    #[cold]
    pub fn fail(&mut self, shared: &mut Shared, index: usize, error: Error) {
        let rail = &self.all[index];
        if rail.qps.is_none() {
            return;
        }
        let error = error.context(format_args!("from {}", rail.name(shared)));
        rail.signal(shared, RailNews::Down(Some(format!("{:.900}", error.to_string()))));
        self.note_failure(shared, index, error.to_string());
        self.all[index].history.limit =
            Some(error).filter(|it| it.kind() == ErrorKind::ResourceExhausted);
    }

    fn note_failure(&mut self, shared: &mut Shared, index: usize, why: String) {
        let was_working = self.all[index].is_working();
        self.destroy(shared, index);
        let others = self.all.iter().filter(|rail| rail.is_working()).count();
        let is_unjoined = self.is_unjoined(&self.all[index]);
        let rail = &mut self.all[index];
        let history = &mut rail.history;
        history.limit = None;
        if was_working {
            history.is_reported = true;
            shared.counters.rail_failures += 1;
            let rest =
                if others == 0 { "no other is working" } else { "the others take its traffic" };
            let how = format!("a rail has failed, and {rest}: {why}");
            shared.events.push_back(Event::Changed { peer: rail.peer, how });
        } else {
            history.failures += 1;
            rail.path = (rail.path + 1) % rail.paths.len();
        }
        let is_recent = history.has_worked && history.failures < MANY_FAILURES;
        let (doublings, longest) = match history.failures {
            0 => (2 * history.relapses, LONGEST_PAUSE),
            failures if is_unjoined => (2 * failures, LONGEST_PAUSE),
            failures => (failures, if is_recent { SHORT_PAUSE } else { LONG_PAUSE }),
        };
        history.pause = (QUICK_TICK * (1 << doublings.min(10))).min(longest);
        history.why = Some(why);
    }

    /// Destroys the queue pairs of the rail at `index`, if it has any.
    pub fn destroy(&mut self, shared: &mut Shared, index: usize) {
        match self.all[index].qps.take() {
            Some(qps) if qps.is_created => {
                self.has_stuck_qp |= shared.devices.get(qps.device).destroy(qps.id).is_err();
                self.draining.push(qps);
            }
            Some(qps) => drop(shared.owners.remove(qps.id)),
            None => {}
        }
    }

    /// Whether a rail has never worked though each of its ports does on another, as on a rail-only fabric.
    fn is_unjoined(&self, rail: &Rail) -> bool {
        let working = || self.all.iter().filter(|it| it.is_working());
        !rail.history.has_worked
            && working().any(|it| it.device == rail.device)
            && working().any(|it| it.remote_port == rail.remote_port)
    }

    /// Why each rail that is wanted does not work.
    fn failures(&self) -> Vec<String> {
        let tier = self.working_tier().unwrap_or(CROSSED - 1);
        let wanted = self.all.iter().filter(|rail| rail.tier <= tier && !self.is_unjoined(rail));
        wanted.filter_map(|rail| rail.history.why.clone()).collect()
    }

    /// A line for each rail and each port that is left out, or `None` while some rail has yet to
    /// work or to fail.
    pub fn troubles(&self) -> Option<Vec<String>> {
        let tier = self.working_tier()?;
        let is_known = |rail: &Rail| rail.is_working() || rail.history.why.is_some();
        let are_known = self.all.iter().filter(|rail| rail.tier <= tier).all(is_known);
        are_known.then(|| [self.failures(), self.unpaired.clone()].concat())
    }

    /// A line for each rail, for reports.
    pub fn describe(&self, shared: &Shared) -> Vec<String> {
        let sound = self.all.iter().filter(|rail| rail.history.why.is_none());
        let sound = sound.filter_map(|rail| Some(rail.name(shared) + &rail.terms()?));
        let left_out = self.failures().into_iter().chain(self.unpaired.iter().cloned());
        sound.chain(left_out.map(|why| format!("left out: {why}"))).collect()
    }
}
