//! What waits for room on the wire to one peer, in order.

use std::collections::VecDeque;

use compact_str::CompactString;
use tensorlane_base::{Error, Result};
use tensorlane_tensor::Buffer;
use tensorlane_transport::Payload;

use super::context::Context;
use super::sequence::Repeat;
use crate::job::{Job, MemoryJob, Purpose};
use crate::parcel::PeerId;

enum Entry {
    /// With its name, if it holds a whole tensor of the user's.
    Message(Box<[u8]>, Option<CompactString>),
    /// An offer, and the memory that is its eager payload.
    Offer(Box<[u8]>, Box<Buffer>),
    Repeat(Repeat),
    Expose(u64),
    /// The same, while a job pins the region.
    Pinning(u64),
    /// Exposing failed, and nothing behind this can go.
    Failed(Error),
}

#[derive(Default)]
pub struct Backlog(VecDeque<Entry>);

impl Backlog {
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push_message(&mut self, bytes: &[u8], name: Option<CompactString>) {
        self.0.push_back(Entry::Message(bytes.into(), name));
    }

    pub fn push_offer(&mut self, bytes: &[u8], payload: Buffer) {
        self.0.push_back(Entry::Offer(bytes.into(), Box::new(payload)));
    }

    pub fn push_expose(&mut self, region: u64) {
        self.0.push_back(Entry::Expose(region));
    }

    /// Puts messages that an earlier wire has lost before all else.
    pub fn push_repeats(&mut self, repeats: VecDeque<Repeat>) {
        repeats.into_iter().rev().for_each(|it| self.0.push_front(Entry::Repeat(it)));
    }

    /// Leaves out a region that the arena has given up.
    pub fn forget_region(&mut self, region: u64) {
        self.0.retain(|it| !matches!(it, Entry::Expose(id) | Entry::Pinning(id) if *id == region));
    }

    /// Sends as much as will go, and says whether anything did. After an error, it gives that again.
    pub fn send(&mut self, context: &mut Context, provider: usize, peer: PeerId) -> Result<bool> {
        let providers = &mut context.providers;
        let mut has_sent = false;
        while let Some(entry) = self.0.front_mut() {
            let is_sent = match entry {
                Entry::Message(bytes, _) => providers[provider].send(peer.rank, bytes),
                Entry::Offer(bytes, payload) => {
                    let payload = Payload { bytes: payload, is_needed: false };
                    providers[provider].send_with_payload(peer.rank, bytes, payload)
                }
                Entry::Repeat(Repeat { message, payload }) => {
                    let payload = Payload { bytes: payload, is_needed: !payload.is_empty() };
                    providers[provider].send_with_payload(peer.rank, message, payload)
                }
                &mut Entry::Expose(region) => {
                    if let Some(pin) = providers.pin_job(provider, region) {
                        let job =
                            MemoryJob { pins: vec![pin], ..MemoryJob::of(Purpose::Expose(peer)) };
                        context.jobs.push_back(Job::Memory(job));
                        *entry = Entry::Pinning(region);
                        break;
                    }
                    let registered = providers.register(provider, region);
                    let exposed =
                        registered.and_then(|()| providers[provider].expose(peer.rank, region));
                    exposed.inspect_err(|error| *entry = Entry::Failed(error.clone()))?
                }
                Entry::Pinning(_) => false,
                Entry::Failed(error) => return Err(error.clone()),
            };
            if !is_sent {
                break;
            }
            self.0.pop_front();
            has_sent = true;
        }
        Ok(has_sent)
    }

    /// Says that a job which `send` started has run. Repeats may have gone ahead of its entry.
    pub fn handle_pinned(&mut self) {
        let first = self.0.iter_mut().find(|entry| !matches!(entry, Entry::Repeat(_)));
        if let Some(entry) = first
            && let Entry::Pinning(region) = *entry
        {
            *entry = Entry::Expose(region);
        }
    }

    /// Empties it, and gives the names of the user's tensors that it held.
    pub fn discard(&mut self) -> impl Iterator<Item = CompactString> + use<> {
        std::mem::take(&mut self.0).into_iter().filter_map(|entry| match entry {
            Entry::Message(_, name) => name,
            _ => None,
        })
    }
}
