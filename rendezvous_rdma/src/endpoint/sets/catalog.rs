//! The tensors of an open set, put together from what its publishers list, and the shards that a read needs.

use std::hash::BuildHasher;

use compact_str::CompactString;
use foldhash::HashMap;
use foldhash::fast::FixedState;
use smallvec::SmallVec;
use tensorlane_base::{Context, Rank, Result, ensure, list_ranks};
use tensorlane_tensor::{DType, Shape};

use crate::endpoint::fetch::{Selection, ShardRead, shape_of};
use crate::endpoint::lease::{Lease, LeasedBytes};
use crate::parcel::Header;
use crate::publish::block::{Block, Shard, is_grid};
use crate::publish::manifest::whole_of;
use crate::publish::part::Part;
use crate::publish::runs::Runs;

/// One entry of one publisher's.
pub struct Listing {
    pub lease: Lease,
    pub shard: Option<Shard>,
    pub encoding: CompactString,
}

/// One tensor of an open set.
pub struct SetTensor {
    /// Of the whole tensor.
    header: Header,
    encoding: CompactString,
    /// There is at least one. No two overlap.
    shards: SmallVec<[(Block, Lease); 1]>,
}

pub struct Catalog {
    pub tensors: Vec<SetTensor>,
    by_name: HashMap<Box<str>, usize>,
}

impl Catalog {
    pub fn of(listings: impl Iterator<Item = Listing>, reader: Rank) -> Result<Self> {
        let mut by_name = HashMap::<Box<str>, usize>::default();
        let mut grouped = Vec::<SmallVec<[Listing; 1]>>::new();
        for listing in listings {
            let index = *by_name.entry(listing.lease.name().into()).or_insert(grouped.len());
            match grouped.get_mut(index) {
                Some(group) => group.push(listing),
                None => grouped.push([listing].into()),
            }
        }
        let tensors = grouped.into_iter().map(|group| SetTensor::of(group, reader));
        Ok(Self { tensors: tensors.collect::<Result<_>>()?, by_name })
    }

    pub fn get(&self, name: &str) -> Option<&SetTensor> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }
}

impl Listing {
    fn owner(&self) -> Rank {
        self.lease.key.get().peer
    }

    fn whole(&self) -> Result<Header> {
        let header = &self.lease.header;
        self.shard.as_ref().map_or_else(|| Ok(header.clone()), |shard| whole_of(header, shard))
    }

    /// All on which its publishers must agree, in words.
    fn describe(&self) -> Result<String> {
        let Header { dtype, shape } = self.whole()?;
        let is_on_gpu = matches!(self.lease.bytes, LeasedBytes::OnGpu(_));
        Ok(match &self.shard {
            _ if !self.encoding.is_empty() => "a plain value".into(),
            Some(_) if is_on_gpu => format!("a shard of {dtype}{shape} in GPU memory"),
            Some(_) => format!("a shard of {dtype}{shape}"),
            None => format!("{dtype}{shape}"),
        })
    }
}

impl SetTensor {
    /// `group` has the listings of one name. One that is no shard is read from its first publisher, so that all
    /// readers get the same. Copies of a shard are alike, and readers spread over them.
    fn of(mut group: SmallVec<[Listing; 1]>, reader: Rank) -> Result<Self> {
        let first = &group[0];
        check_agreement(&group).context(|| format!("'{:.80}'", first.lease.name()))?;
        let header = first.whole()?;
        let encoding = first.encoding.clone();
        if first.shard.is_none() {
            let shards = [(Block::all_of(&header.shape), group.swap_remove(0).lease)].into();
            return Ok(Self { header, encoding, shards });
        }
        let mut places = HashMap::<Block, usize>::default();
        let mut copies = Vec::<(Block, Vec<Lease>)>::new();
        for Listing { lease, shard, .. } in group {
            let Some(block) = shard.map(|it| it.block(lease.shape())).transpose()? else {
                continue;
            };
            let place = *places.entry(block.clone()).or_insert(copies.len());
            copies.extend((place == copies.len()).then_some((block, Vec::new())));
            copies[place].1.push(lease);
        }
        let choose = |(block, mut leases): (Block, Vec<Lease>)| {
            let own = leases.iter().position(|it| it.key.get().peer == reader);
            // Tied weights have one place, and so are read from one copy.
            let place = FixedState::default().hash_one(leases[0].span().map(|it| it.offset));
            let spread = reader.wrapping_add(place as usize) % leases.len();
            (block, leases.swap_remove(own.unwrap_or(spread)))
        };
        let tensor = Self { header, encoding, shards: copies.into_iter().map(choose).collect() };
        let blocks =
            Vec::from_iter(tensor.shards.iter().map(|it| &it.0).filter(|it| !it.is_empty()));
        ensure!(
            is_grid(&blocks),
            InvalidArgument,
            "the shards of '{:.80}' overlap, or do not form a grid",
            tensor.name()
        );
        Ok(tensor)
    }

    /// Its name in the set.
    pub fn name(&self) -> &str {
        self.shards[0].1.name()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.header.dtype
    }

    /// That of the whole tensor, however it is sharded.
    pub fn shape(&self) -> &Shape {
        &self.header.shape
    }

    /// See [`SetEntry::encoding`](super::SetEntry::encoding).
    pub fn encoding(&self) -> &str {
        &self.encoding
    }

    /// Checks `part` against the tensor, and against the dtype and the shape of any destination.
    pub(super) fn select(
        &self,
        part: &Part,
        into: Option<(DType, &[usize])>,
    ) -> Result<Selection<'_>> {
        match &self.shards[..] {
            [(_, lease)] if lease.shape() == self.shape() => lease.select(part, into),
            _ => {
                self.select_shards(part, into).context(|| format!("fetching '{:.80}'", self.name()))
            }
        }
    }

    fn select_shards(&self, part: &Part, into: Option<(DType, &[usize])>) -> Result<Selection<'_>> {
        let shape = shape_of(part, &self.header, into)?;
        let bytes = shape.bytes(self.dtype())?;
        let width = self.dtype().size().unwrap_or(1);
        let mut shards = SmallVec::new();
        for (wanted, place) in part.moves(self.shape())? {
            let mut found = 0;
            for (block, lease) in &self.shards {
                let Some(common) = wanted.overlap(block) else { continue };
                let from = common.moved(block, &Block::all_of(lease.shape()));
                let to = common.moved(&wanted, &place);
                let runs = Runs::of_block((&from, lease.shape()), (&to, &shape), width);
                shards.push(ShardRead { lease, runs });
                found += common.elements();
            }
            ensure!(
                found == wanted.elements(),
                NotFound,
                "it is sharded, and the shards of {} lack some of what is asked for; open the set at all \
                 the ranks that publish it",
                list_ranks(&Vec::from_iter(self.shards.iter().map(|it| it.1.key.get().peer)))
            );
        }
        Ok(Selection { lease: &self.shards[0].1, part: part.clone(), shape, bytes, shards })
    }
}

fn check_agreement(group: &[Listing]) -> Result<()> {
    let [first, others @ ..] = group else { return Ok(()) };
    if others.is_empty() {
        return Ok(());
    }
    let expected = first.describe()?;
    for other in others {
        let found = other.describe()?;
        ensure!(
            found == expected,
            InvalidArgument,
            "it is {expected} on rank {}, but {found} on rank {}",
            first.owner(),
            other.owner()
        );
    }
    Ok(())
}
