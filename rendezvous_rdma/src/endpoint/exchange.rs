//! Bytes to and from several ranks at once, with no tensor made of them. A small collective is
//! little else, and making a tensor takes as long as sending it.

use tensorlane_base::{Error, Rank, Result, Wait};
use tensorlane_tensor::{BufferMut, DType, Shape, raw};

use super::handle::Endpoint;
use super::receive::Take;
use crate::key::Key;
use crate::progress::Awaited;
use crate::wire::INLINE_LIMIT;

impl Endpoint {
    /// Sends a copy of `bytes` under a step's `key` to each of `peers`, which are other ranks.
    #[inline]
    pub fn send_to_each(
        &self,
        key: Key<'_>,
        mut peers: impl Iterator<Item = Rank>,
        bytes: &[u8],
    ) -> Result<()> {
        if bytes.len() > INLINE_LIMIT {
            let copy = raw::from_parts(
                DType::U8,
                Shape::new(&[bytes.len()])?,
                BufferMut::copy_of(self, bytes)?.freeze(),
            )?;
            return peers.try_for_each(|peer| self.send(Key { peer, ..key }, &copy, Wait::FOREVER));
        }
        let shape = Shape::new(&[bytes.len()])?;
        let mut state = self.lock()?;
        let sent = peers.try_for_each(|peer| {
            state.machine.send_eager(Key { peer, ..key }, DType::U8, &shape, bytes)
        });
        drop(state);
        sent.map_err(|error| self.blame(error))
    }

    /// Sends another rank up to `INLINE_LIMIT` bytes, and polls for a moment for as small a tensor from
    /// it. That is shown to `take`, aligned to a word, and stays unless `take` says true, as this then does.
    #[inline(always)]
    pub fn swap(
        &self,
        key: Key<'_>,
        bytes: &[u8],
        mut take: impl FnMut(&[u8]) -> bool,
    ) -> Result<bool> {
        let shape = Shape::new(&[bytes.len()])?;
        let mut state = self.lock()?;
        if let Err(error) = state.machine.send_eager(key, DType::U8, &shape, bytes) {
            drop(state);
            return Err(self.blame(error));
        }
        // SAFETY: with a limit of 0 the bytes are inline, in this rank's own buffer.
        #[allow(unsafe_code)]
        Ok(state.take_directly(key, 0, |_, theirs| take(unsafe { theirs.assume_unchanging() })))
    }

    /// Shows `take` the bytes of the next tensor under a step's `key` from each of `awaited`, as they come,
    /// and removes their senders. They have any alignment, and `take` must not use the endpoint.
    ///
    /// It fails as soon as any rank has died or `take` refuses its bytes, even if others are late.
    #[inline]
    pub fn take_from_each(
        &self,
        key: Key<'_>,
        awaited: &mut Awaited,
        wait: Wait<'_>,
        mut take: impl FnMut(Rank, &[u8]) -> Result<()>,
    ) -> Result<()> {
        wait.check_cancel()?;
        let mut refusal: Option<Error> = None;
        self.lock()?.take_from_each(key, awaited, |peer, bytes| {
            if let Err(error) = take(peer, bytes) {
                refusal.get_or_insert(error);
            }
        });
        match refusal {
            Some(error) => Err(error),
            None if awaited.is_empty() => Ok(()),
            None => self.await_each(key, awaited, wait, &mut take),
        }
    }

    #[inline(never)]
    fn await_each(
        &self,
        key: Key<'_>,
        awaited: &mut Awaited,
        wait: Wait<'_>,
        take: &mut dyn FnMut(Rank, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let inbox = self.inbox()?;
        inbox.post(Take::View, awaited.iter().map(|&peer| (peer, Key { peer, ..key })))?;
        while !awaited.is_empty() {
            if let Some((peer, tensor)) = inbox.next(wait)? {
                awaited.retain(|it| *it != peer);
                take(peer, raw::buffer(&tensor?.on_host(wait)?))?;
            }
        }
        Ok(())
    }
}
