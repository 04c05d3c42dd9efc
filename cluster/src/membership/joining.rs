//! What a rank knows while its job forms, and the errors for a job that does not.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tensorlane_base::settings::Addresses;
use tensorlane_base::{Error, Rank, Result, Settings, error, list_ranks};

use super::context::Context;
use super::roster::{JoinRequests, is_local, move_to_ipv6, rosters};
use crate::frame::{HostInfo, Join, Member, Roster};
use crate::meeting::first_of_each_family;

/// How long a rank whose join has timed out waits for rank 0 to say which ranks are missing.
const OVERDUE_GRACE: Duration = Duration::from_secs(2);

pub struct Joining {
    host_info: HostInfo,
    /// The address of rank 0 that was dialled last.
    root: SocketAddr,
    /// An IPv6 address of rank 0 that this rank has a route to. On rank 0, one that another rank
    /// has a route to.
    root_ipv6: Option<Ipv6Addr>,
    /// For each address of rank 0, the result of the last attempt to connect.
    calls_to_root: BTreeMap<SocketAddr, String>,
    /// How many addresses of rank 0 there are to try.
    routes: usize,
    /// On rank 0, the addresses at which other hosts have reached it.
    reached_at: Vec<IpAddr>,
    /// On rank 0, the ranks that have joined.
    members: JoinRequests,
    timeout: Duration,
    timeout_source: &'static str,
    /// When to give up, in the time of [`Context::now`].
    deadline: Duration,
    is_overdue: bool,
}

impl Joining {
    pub fn new(
        rank: Rank,
        me: Member,
        host_info: HostInfo,
        root: SocketAddr,
        settings: &Settings,
    ) -> Self {
        Self {
            members: [(rank, (me, host_info.clone()))].into(),
            host_info,
            root,
            root_ipv6: None,
            calls_to_root: BTreeMap::new(),
            routes: 1,
            reached_at: Vec::new(),
            timeout: settings.join_timeout,
            timeout_source: settings.join_timeout_source,
            deadline: settings.join_timeout,
            is_overdue: false,
        }
    }

    pub fn root(&self) -> SocketAddr {
        self.root
    }

    pub fn deadline(&self) -> Duration {
        self.deadline
    }

    pub fn handle_delay(&mut self, time: Duration) {
        self.deadline = self.deadline.saturating_sub(time);
    }

    /// Gives rank 0 time to say which ranks are missing. Returns false if it has had that.
    pub fn extend_deadline(&mut self) -> bool {
        self.deadline += OVERDUE_GRACE;
        !std::mem::replace(&mut self.is_overdue, true)
    }

    pub fn handle_routes(&mut self, roots: &[SocketAddr]) {
        self.routes = roots.len();
        let ips = Vec::from_iter(roots.iter().map(SocketAddr::ip).filter(|&ip| !is_local(ip)));
        self.root_ipv6 = first_of_each_family(&ips).and_then(|it| it.ipv6);
    }

    pub fn handle_calling_root(&mut self, root: SocketAddr) {
        self.root = root;
        self.calls_to_root.entry(root).or_insert_with(|| "no reply".into());
    }

    pub fn handle_failed_call(&mut self, how: String) {
        self.calls_to_root.insert(self.root, how);
    }

    /// This rank's request, once it has reached rank 0. That may change the main address of `me`.
    pub fn request(&self, me: &mut Member) -> Join {
        // IPv4 is tried first, so reaching rank 0 by IPv6 means that IPv4 does not work from here.
        if let Some(ip) = me.ipv6.take_if(|_| self.root.is_ipv6()) {
            me.address.set_ip(ip.into());
        }
        let root = Addresses { main: self.root.ip(), ipv6: self.root_ipv6 };
        Join { member: *me, host_info: self.host_info.clone(), root }
    }

    /// On rank 0, takes a request. The last of `size` gives each rank's roster, and the others none.
    pub fn handle_request(&mut self, rank: Rank, join: Join, size: usize) -> Result<Vec<Roster>> {
        let Join { member, host_info, root } = join;
        self.members.insert(rank, (member, host_info));
        if !is_local(root.main) && !self.reached_at.contains(&root.main) {
            self.reached_at.push(root.main);
        }
        self.root_ipv6 = self.root_ipv6.or(root.ipv6);
        if self.members.len() < size {
            return Ok(Vec::new());
        }
        let mut home = first_of_each_family(&self.reached_at).unwrap_or(self.root.ip().into());
        // Ranks that came by different IPv4 networks may have no route to each other there.
        let is_split = self.reached_at.iter().filter(|ip| ip.is_ipv4()).count() > 1;
        if let Some(ip) = home.ipv6.or(self.root_ipv6)
            && is_split
            && move_to_ipv6(&mut self.members)
        {
            home = IpAddr::V6(ip).into();
        }
        rosters(&self.members, home)
    }

    /// On rank 0, the host of each rank that has joined.
    pub fn into_hosts(self) -> Vec<HostInfo> {
        self.members.into_values().map(|(_, host_info)| host_info).collect()
    }

    /// Why a process that attaches gives up, once it has tried each of rank 0's addresses in vain. Unlike
    /// a rank, it does not wait for rank 0 to start.
    pub fn blame_the_ticket(&self) -> Option<Error> {
        let calls = self.calls_to_root.iter().map(|(root, how)| format!("{root} ({how})"));
        let calls = Vec::from_iter(calls).join(" or ");
        (self.calls_to_root.len() >= self.routes).then(|| {
            error!(
                Unavailable,
                "no job answers at {calls}; it has ended, or a firewall is in the way"
            )
        })
    }

    /// Why a rank other than 0 gives up.
    pub fn blame_root(&self, is_found: bool, context: &Context) -> Error {
        let mut why = format!(
            "rank 0 did not answer at {} within {:?} ({})",
            self.root, self.timeout, self.timeout_source
        );
        if !is_found && !is_local(self.root.ip()) {
            let calls = self.calls_to_root.iter().map(|(root, how)| format!("{root} ({how})"));
            let calls = Vec::from_iter(calls).join(" and ");
            why += &format!("; {} at {} called {calls}", context.who(), context.me.addresses());
            why += &format!("; {}", context.firewall_advice());
        }
        error!(DeadlineExceeded, "{why}").caused_by(0)
    }

    /// Why rank 0 gives up.
    pub fn blame_the_missing(&self, context: &Context) -> Error {
        let missing = Vec::from_iter((0..context.size).filter(|it| !self.members.contains_key(it)));
        let mut why =
            format!("{} did not join in time ({})", list_ranks(&missing), self.timeout_source);
        let address = context.me.address;
        if !address.ip().is_loopback() {
            why += &format!("; rank 0 listens at {address}; {}", context.firewall_advice());
        }
        missing.into_iter().fold(error!(DeadlineExceeded, "{why}"), Error::caused_by)
    }
}
