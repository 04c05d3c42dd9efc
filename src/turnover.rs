//! Processes that come and go while the job runs: those that attach, and replacements of its ranks.

use tensorlane_rendezvous_rdma::Endpoint;

use crate::join::settings;
use crate::wait::WaitOptions;
use crate::{Invitation, Result, Ticket, World};

/// The same as [`World::attach`].
pub fn attach(ticket: impl ToString) -> Result<World> {
    World::attach(ticket)
}

impl World {
    /// A ticket with which any number of processes can [attach](Self::attach) to this job, until it is
    /// [revoked](Self::revoke). Any of the job's own ranks may ask, and rank 0 must be alive.
    ///
    /// It leads to where the job listens. For a job on one host that is
    /// [only loopback](Ticket::is_loopback_only); [`invite_with`](Self::invite_with) opens it to others.
    ///
    /// ```
    /// # fn main() -> tensorlane::Result<()> {
    /// use tensorlane::{Tensor, World};
    ///
    /// let trainer = World::join()?;
    /// trainer.publish("step", Tensor::scalar(7i64))?;
    /// let ticket = trainer.invite()?.to_string();
    ///
    /// // This would be in another process.
    /// let server = World::attach(ticket)?;
    /// assert_eq!(server.fetch(0, "step")?, Tensor::scalar(7i64));
    /// assert_eq!(trainer.next_arrival()?, server.rank());
    /// # Ok(())
    /// # }
    /// ```
    pub fn invite(&self) -> Result<Ticket> {
        self.invite_with(&Invitation::default())
    }

    /// As [`invite`](Self::invite), for a ticket that expires or that leads to another address.
    pub fn invite_with(&self, invitation: &Invitation) -> Result<Ticket> {
        self.endpoint().invite(invitation, self.wait_options.start())
    }

    /// Lets nobody else attach with `ticket`. Those that have stay, until they are [detached](Self::detach).
    pub fn revoke(&self, ticket: impl ToString) -> Result<()> {
        self.endpoint().revoke(&ticket.to_string().parse()?, self.wait_options.start())
    }

    /// Puts out an attached process, as if it had died. It does nothing if that has gone already.
    pub fn detach(&self, rank: usize) -> Result<()> {
        self.endpoint().detach(rank, self.wait_options.start())
    }

    /// Attaches to the running job that gave `ticket`, which is a [`Ticket`] or its text. The job's ranks
    /// make no call for that, and no launcher is needed.
    ///
    /// This process gets a [rank](Self::rank) that no other has had, at or past the job's size. It can read
    /// what is published, publish, send, receive and be in groups. It has no part in the job's barriers,
    /// and nothing fails when it goes but the calls that name it.
    pub fn attach(ticket: impl ToString) -> Result<Self> {
        Self::attach_as(&ticket.to_string(), WaitOptions::default())
    }

    /// Not public API.
    #[doc(hidden)]
    pub fn attach_as(ticket: &str, wait_options: WaitOptions) -> Result<Self> {
        Endpoint::attach(&ticket.parse()?, settings()?, wait_options.start()).map(Self::of_endpoint)
    }

    /// The ranks of the processes that are attached now, in order.
    pub fn attached(&self) -> Result<Vec<usize>> {
        self.endpoint().attached(self.wait_options.start())
    }

    /// Waits for a process to attach, and gives its rank. Each is given once and in the order of arrival, even
    /// if it came before the call or has gone since. The last 65,536 are kept for that. Of those that attach at
    /// once, a higher rank may arrive first.
    pub fn next_arrival(&self) -> Result<usize> {
        self.endpoint().next_arrival(self.wait_options.start())
    }

    /// The same for an attached process that leaves, dies, goes silent or is detached.
    pub fn next_departure(&self) -> Result<usize> {
        self.endpoint().next_departure(self.wait_options.start())
    }

    /// Waits until another process has joined in place of `rank`, which has gone, and goes on with that.
    ///
    /// Until then sends, receives, values, groups and barriers that need the rank fail, although what its
    /// replacement publishes can be read. What the old process had sent or stored is dropped. Groups
    /// that it was in stay failed, and [asking for one](Self::group) again makes it anew.
    ///
    /// It says false at once if the rank is alive and needs no accepting. Rank 0 cannot be replaced.
    pub fn accept(&self, rank: usize) -> Result<bool> {
        self.endpoint().accept(rank, self.wait_options.start())
    }

    /// The ranks whose replacements have joined and wait to be [accepted](Self::accept), in order.
    pub fn restarted(&self) -> Result<Vec<usize>> {
        self.endpoint().restarted(self.wait_options.start())
    }

    /// How many processes had this rank before this one. It is 0 unless this is a replacement.
    pub fn restarts(&self) -> usize {
        self.endpoint().restarts()
    }
}
