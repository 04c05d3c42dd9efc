//! The posted and the unexpected queues of one channel: under each key, receives wait for items or
//! items for receives, in order.

use std::collections::VecDeque;

use hashbrown::HashMap;
use tensorlane_base::Rank;

use crate::key::{Key, OwnedKey};
use crate::parcel::Item;
use crate::request::{Arrival, RequestId};

#[derive(Default)]
pub struct Table {
    /// One receive, older than any in `receives` under its key. A program that waits for one thing
    /// at a time needs no more, and so hashes nothing.
    first: Option<(OwnedKey, RequestId)>,
    receives: ByKey<RequestId>,
    items: ByKey<(Arrival, Item<'static>)>,
}

/// A queue for each key. None is empty.
struct ByKey<T>(HashMap<OwnedKey, VecDeque<T>>);

impl<T> Default for ByKey<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T> ByKey<T> {
    fn of(&mut self, key: Key<'_>) -> &mut VecDeque<T> {
        self.0.entry_ref(&key).or_insert_with(|| VecDeque::with_capacity(1))
    }

    /// Changes a key's queue, if it has one.
    #[inline]
    fn change<R>(&mut self, key: Key<'_>, change: impl FnOnce(&mut VecDeque<T>) -> R) -> Option<R> {
        let queue = self.0.get_mut(&key)?;
        let result = change(queue);
        if queue.is_empty() {
            self.0.remove(&key);
        }
        Some(result)
    }
}

impl Table {
    pub fn is_empty(&self) -> bool {
        self.first.is_none() && self.receives.0.is_empty() && self.items.0.is_empty()
    }

    /// Whether anything waits under `key`.
    #[inline]
    pub fn knows(&self, key: Key<'_>) -> bool {
        self.first.as_ref().is_some_and(|(first, _)| first.get() == key)
            || self.receives.0.contains_key(&key)
            || self.items.0.contains_key(&key)
    }

    #[inline]
    pub fn push_receive(&mut self, key: Key<'_>, id: RequestId) {
        if self.first.is_none() && !self.receives.0.contains_key(&key) {
            self.first = Some(((&key).into(), id));
        } else {
            self.receives.of(key).push_back(id);
        }
    }

    /// What `pop_receive` would give.
    pub fn next_receive(&self, key: Key<'_>) -> Option<RequestId> {
        let first = self.first.as_ref().filter(|(first, _)| first.get() == key).map(|it| it.1);
        first.or_else(|| self.receives.0.get(&key)?.front().copied())
    }

    #[inline]
    pub fn pop_receive(&mut self, key: Key<'_>) -> Option<RequestId> {
        match self.first.take_if(|(first, _)| first.get() == key) {
            Some((_, id)) => Some(id),
            None => self.receives.change(key, VecDeque::pop_front)?,
        }
    }

    pub fn remove_receive(&mut self, key: Key<'_>, id: RequestId) {
        if self.first.take_if(|(_, first)| *first == id).is_none() {
            self.receives.change(key, |ids| ids.remove(ids.iter().position(|&it| it == id)?));
        }
    }

    /// Removes the receives from one rank, or from all.
    pub fn take_receives(&mut self, from: Option<Rank>) -> Vec<RequestId> {
        let wanted = |key: &OwnedKey| from.is_none_or(|from| key.get().peer == from);
        let first = self.first.take_if(|(key, _)| wanted(key)).map(|(_, id)| id);
        let rest = self.receives.0.extract_if(|key, _| wanted(key)).flat_map(|(_, ids)| ids);
        first.into_iter().chain(rest).collect()
    }

    /// Every posted receive, in no order.
    pub fn receives(&self) -> impl Iterator<Item = (Key<'_>, RequestId)> {
        let first = self.first.iter().map(|(key, id)| (key.get(), *id));
        let queues = self.receives.0.iter();
        first.chain(queues.flat_map(|(key, ids)| ids.iter().map(|&id| (key.get(), id))))
    }

    pub fn push_item(&mut self, key: Key<'_>, arrival: Arrival, item: Item<'static>) {
        self.items.of(key).push_back((arrival, item));
    }

    /// What `pop_item` would give.
    #[inline]
    pub fn next_item(&self, key: Key<'_>) -> Option<&(Arrival, Item<'static>)> {
        self.items.0.get(&key)?.front()
    }

    #[inline]
    pub fn pop_item(&mut self, key: Key<'_>) -> Option<(Arrival, Item<'static>)> {
        self.items.change(key, VecDeque::pop_front)?
    }

    /// Undoes `pop_item`.
    pub fn return_item(&mut self, key: Key<'_>, arrival: Arrival, item: Item<'static>) {
        self.items.of(key).push_front((arrival, item));
    }

    /// Puts an item before all that arrived after it.
    pub fn insert_item(&mut self, key: Key<'_>, arrival: Arrival, item: Item<'static>) {
        let queue = self.items.of(key);
        let place = queue.partition_point(|(other, _)| *other <= arrival);
        queue.insert(place, (arrival, item));
    }

    /// Every item that waits, in no order.
    pub fn items(&self) -> impl Iterator<Item = (Key<'_>, &Item<'static>)> {
        self.items.0.iter().flat_map(|(key, items)| items.iter().map(|(_, item)| (key.get(), item)))
    }

    #[inline]
    pub fn has_items(&self) -> bool {
        !self.items.0.is_empty()
    }

    /// How many slots `first_items` may have to pass over.
    pub fn item_slots(&self) -> usize {
        self.items.0.capacity()
    }

    /// The first item under each key, in no order.
    pub fn first_items(&self) -> impl Iterator<Item = (Key<'_>, &(Arrival, Item<'static>))> {
        self.items.0.iter().filter_map(|(key, items)| Some((key.get(), items.front()?)))
    }

    /// The keys under which items wait, in no order.
    pub fn item_keys(&self) -> impl Iterator<Item = Key<'_>> {
        self.items.0.keys().map(OwnedKey::get)
    }

    /// Drops the items from some ranks, and gives the requests among them that were given back.
    pub fn remove_items(&mut self, is_from: impl Fn(Rank) -> bool) -> Vec<RequestId> {
        let items = self.items.0.extract_if(|key, _| is_from(key.get().peer)).flat_map(|it| it.1);
        items
            .filter_map(|(_, item)| if let Item::GivenBack(id) = item { Some(id) } else { None })
            .collect()
    }

    /// Every item, with the rank that sent it.
    pub fn into_items(self) -> impl Iterator<Item = (Rank, Item<'static>)> {
        let from = |(key, items): (OwnedKey, VecDeque<_>)| {
            items.into_iter().map(move |(_, item)| (key.get().peer, item))
        };
        self.items.0.into_iter().flat_map(from)
    }
}
