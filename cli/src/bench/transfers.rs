//! The benchmarks of plain transfers. Each gives its samples on rank 0.
//!
//! Without `--touch` the source never changes, and is checked in the destination when the timing is
//! over. With it, every transfer has its own stamp. Both end with a transfer of a fresh pattern.

use tensorlane::{Result, Tensor, TensorMut, World};
use tensorlane_rendezvous_rdma::INLINE_LIMIT;

use super::case::{Case, Mode};
use super::heap;
use super::payload::Payload::{self, Pattern, Stamp};

const NAME: &str = "bench";

/// One rank's buffers, and the way its mode moves bytes through them.
trait Side {
    /// Sends the source, after filling it if there is a `fresh` payload.
    fn send(&mut self, fresh: Option<Payload>) -> Result<()>;

    fn receive(&mut self, expected: Option<Payload>) -> Result<()>;

    fn destination(&self) -> &[u8];

    /// Verifies the data from the timed transfers, and then receives and verifies a new pattern.
    fn receive_last(&mut self, world: &World, case: Case) -> Result<()> {
        if !case.touch {
            Pattern(1 - world.rank() as u64).check(self.destination())?;
        }
        self.receive(Some(Pattern(2)))
    }
}

/// The side of `foreign`.
struct Slices<'a> {
    world: &'a World,
    peer: usize,
    source: Vec<u8>,
    destination: Vec<u8>,
}

impl<'a> Slices<'a> {
    fn new(world: &'a World, case: Case, sends: bool, receives: bool) -> Result<Self> {
        let mut source = heap::zeros(case, if sends { case.bytes } else { 0 })?;
        let destination = heap::zeros(case, if receives { case.bytes } else { 0 })?;
        Pattern(world.rank() as u64).write(&mut source);
        Ok(Self { world, peer: 1 - world.rank(), source, destination })
    }
}

impl Side for Slices<'_> {
    #[inline]
    fn send(&mut self, fresh: Option<Payload>) -> Result<()> {
        if let Some(payload) = fresh {
            payload.write(&mut self.source);
        }
        self.world.send_slice(self.peer, NAME, [self.source.len()], &self.source)
    }

    #[inline]
    fn receive(&mut self, expected: Option<Payload>) -> Result<()> {
        self.world.recv_slice(self.peer, NAME, [self.destination.len()], &mut self.destination)?;
        expected.map_or(Ok(()), |payload| payload.check(&self.destination))
    }

    fn destination(&self) -> &[u8] {
        &self.destination
    }
}

/// The side of `copy` and `view`.
struct Tensors<'a> {
    world: &'a World,
    case: Case,
    peer: usize,
    source: Option<Tensor>,
    destination: TensorMut<u8>,
}

impl<'a> Tensors<'a> {
    fn new(world: &'a World, case: Case, sends: bool, receives: bool) -> Result<Self> {
        let len = if receives && case.mode != Mode::View { case.bytes } else { 0 };
        let peer = 1 - world.rank();
        let destination = world.zeros([len])?;
        let mut side = Self { world, case, peer, source: None, destination };
        if sends {
            side.write(Pattern(world.rank() as u64))?;
        }
        Ok(side)
    }

    /// Fills the source tensor. It is reused if the peer only got a copy. If the peer read it in
    /// place, a new one is allocated, because the arena can pick memory that is faster to write.
    #[inline]
    fn write(&mut self, payload: Payload) -> Result<()> {
        let len = self.case.bytes;
        let copied = self.source.take().filter(|_| len <= INLINE_LIMIT);
        let mut source = match copied.map(Tensor::thaw) {
            Some(Ok(source)) => source,
            _ => self.world.empty([len])?,
        };
        payload.write(source.as_mut_slice());
        self.source = Some(source.freeze());
        Ok(())
    }
}

impl Side for Tensors<'_> {
    #[inline]
    fn send(&mut self, fresh: Option<Payload>) -> Result<()> {
        fresh.map_or(Ok(()), |payload| self.write(payload))?;
        self.world.send(self.peer, NAME, self.source.as_ref().expect("a sender has a source"))
    }

    #[inline]
    fn receive(&mut self, expected: Option<Payload>) -> Result<()> {
        if self.case.mode == Mode::View {
            let view = self.world.recv_view(self.peer, NAME)?;
            return expected.map_or(Ok(()), |payload| payload.check(view.as_slice()?));
        }
        self.world.recv_into(self.peer, NAME, &mut self.destination)?;
        expected.map_or(Ok(()), |payload| payload.check(self.destination.as_slice()))
    }

    fn destination(&self) -> &[u8] {
        self.destination.as_slice()
    }
}

pub fn latency(world: &World, case: Case) -> Result<Vec<f64>> {
    match case.mode {
        Mode::Foreign => round_trips(world, case, Slices::new(world, case, true, true)?),
        _ => round_trips(world, case, Tensors::new(world, case, true, true)?),
    }
}

fn round_trips(world: &World, case: Case, mut side: impl Side) -> Result<Vec<f64>> {
    let first = world.rank() == 0;
    let times = case.time(2 * case.batch(), |number, clock| {
        clock();
        (0..case.batch() as u64).try_for_each(|trip| {
            let stamp = case.touch.then_some(Stamp(number * 64 + trip));
            if first {
                side.send(stamp)?;
                side.receive(stamp)
            } else {
                side.receive(stamp)?;
                side.send(stamp)
            }
        })
    })?;
    side.send(Some(Pattern(2)))?;
    side.receive_last(world, case).map(|()| times)
}

pub fn bandwidth(world: &World, case: Case) -> Result<Vec<f64>> {
    let sends = world.rank() == 0;
    match case.mode {
        Mode::Foreign => stream(world, case, Slices::new(world, case, sends, !sends)?),
        _ => stream(world, case, Tensors::new(world, case, sends, !sends)?),
    }
}

fn stream(world: &World, case: Case, mut side: impl Side) -> Result<Vec<f64>> {
    let sends = world.rank() == 0;
    let window = if case.bytes <= 1 << 20 { 64 } else { 1 };
    let times = case.time(window, |number, clock| {
        let mut stamps = (0..window as u64).map(|it| case.touch.then_some(Stamp(number * 64 + it)));
        if sends {
            stamps.try_for_each(|stamp| side.send(stamp))?;
            clock();
            world.recv(1, "ack").map(drop)
        } else {
            stamps.try_for_each(|stamp| side.receive(stamp))?;
            world.send(0, "ack", Tensor::scalar(true))
        }
    })?;
    if sends { side.send(Some(Pattern(2))) } else { side.receive_last(world, case) }.map(|()| times)
}

pub fn get(world: &World, case: Case) -> Result<Vec<f64>> {
    let payload = Stamp(0x0807_0605_0403_0201);
    if world.rank() == 1 {
        for payload in [payload, Pattern(2)] {
            let mut next = world.empty([case.bytes])?;
            payload.write(next.as_mut_slice());
            world.publish(NAME, next.freeze())?;
            world.send(0, "published", Tensor::scalar(true))?;
            world.recv(0, "read")?;
        }
        return world.withdraw(NAME).map(|_| Vec::new());
    }
    // A read has no form for a slice, so `foreign` registers its vector once.
    let mut tensor = match case.mode {
        Mode::Foreign => world.register([case.bytes], heap::zeros::<u8>(case, case.bytes)?)?,
        _ => world.zeros([case.bytes])?,
    };
    world.recv(1, "published")?;
    let published = world.open(1, NAME)?;
    let batch = case.batch();
    let times = case.time(batch, |_, clock| {
        clock();
        (0..batch).try_for_each(|_| {
            published.read_into(&mut tensor)?;
            if case.touch { payload.check(tensor.as_slice()) } else { Ok(()) }
        })
    })?;
    payload.check(tensor.as_slice())?;
    world.send(1, "read", Tensor::scalar(true))?;
    world.recv(1, "published")?;
    world.open(1, NAME)?.read_into(&mut tensor)?;
    Pattern(2).check(tensor.as_slice())?;
    world.send(1, "read", Tensor::scalar(true)).map(|()| times)
}
