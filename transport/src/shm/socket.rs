//! The Unix socket beside each pair of rings. It passes descriptors, and its shutdown tells the
//! peer that we no longer read its memory.
//!
//! Names are abstract, so nothing is left in a file system, and reaching one proves that both
//! ranks share a kernel.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, RecvMsg,
    ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix,
    SocketFlags, SocketType,
};
use tensorlane_os::Private;
use tensorlane_os::limits::explain_open;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// One packet, with descriptors that are borrowed to send and owned when received.
pub enum Packet<Fd> {
    /// The first in each direction.
    Hello {
        proof: [u8; 32],
        ring: Fd,
        bell: Fd,
    },
    Expose {
        region: u64,
        memory: Fd,
    },
    Retire {
        region: u64,
    },
}

impl<Fd> Packet<Fd> {
    pub fn parse(bytes: &[u8], mut fds: impl Iterator<Item = Fd>) -> Option<Self> {
        let (tag, body) = bytes.split_first()?;
        let region = body.try_into().map(u64::from_le_bytes);
        Some(match (tag, body.try_into(), region, fds.next(), fds.next()) {
            (b'H', Ok(proof), _, Some(ring), Some(bell)) => Self::Hello { proof, ring, bell },
            (b'E', _, Ok(region), Some(memory), None) => Self::Expose { region, memory },
            (b'R', _, Ok(region), None, None) => Self::Retire { region },
            _ => return None,
        })
    }
}

pub enum Received {
    Packet(Packet<OwnedFd>),
    /// No descriptor is free for what the next packet carries, so it stays in the socket.
    NoDescriptor(Packet<()>),
    Nothing,
    /// The peer has exited or has shut down its half of the socket.
    End,
}

pub struct Socket(Private<OwnedFd>);

impl Socket {
    fn new() -> io::Result<Self> {
        let open =
            || Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?);
        Private::open(open).map(Self)
    }

    pub fn listen(name: &[u8]) -> io::Result<Self> {
        let socket = Self::new()?;
        net::bind(&*socket.0, &SocketAddrUnix::new_abstract_name(name)?)?;
        net::listen(&*socket.0, i32::MAX)?;
        Ok(socket)
    }

    pub fn connect(name: &[u8]) -> io::Result<Self> {
        let socket = Self::new()?;
        net::connect(&*socket.0, &SocketAddrUnix::new_abstract_name(name)?)?;
        Ok(socket)
    }

    pub fn accept(&self) -> io::Result<Self> {
        Private::open(|| Ok(net::accept_with(&*self.0, FLAGS)?)).map(Self)
    }

    /// Says false if the socket is full.
    pub fn send(&self, packet: Packet<BorrowedFd<'_>>) -> io::Result<bool> {
        let (tag, body, fds) = match packet {
            Packet::Hello { proof, ring, bell } => (b'H', proof.to_vec(), vec![ring, bell]),
            Packet::Expose { region, memory } => (b'E', region.to_le_bytes().into(), vec![memory]),
            Packet::Retire { region } => (b'R', region.to_le_bytes().into(), vec![]),
        };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        let parts = [IoSlice::new(std::slice::from_ref(&tag)), IoSlice::new(&body)];
        match net::sendmsg(&*self.0, &parts, &mut control, SendFlags::NOSIGNAL) {
            Ok(_) => Ok(true),
            // A peer that has gone is reported by `receive`, after what it had sent.
            Err(Errno::AGAIN | Errno::PIPE | Errno::CONNRESET) => Ok(false),
            Err(error) => Err(explain_open(error.into())),
        }
    }

    pub fn receive(&self) -> io::Result<Received> {
        let mut bytes = [0; 64];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        // The kernel closes descriptors that it cannot deliver, unless the packet is only peeked
        // at.
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::PEEK;
        let Some(got) = self.receive_packet(&mut bytes, &mut control, flags)? else {
            return Ok(Received::Nothing);
        };
        let fds = Vec::from_iter(control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(fds) => fds.collect(),
            _ => Vec::new(),
        }));
        if got.bytes == 0 {
            return Ok(Received::End);
        }
        let bytes = &bytes[..got.bytes];
        let is_cut = got.flags.contains(ReturnFlags::CTRUNC);
        let whole = |count| Packet::parse(bytes, std::iter::repeat_n((), count));
        if is_cut && let Some(packet) = (fds.len() + 1..=2).find_map(whole) {
            return Ok(Received::NoDescriptor(packet));
        }
        self.skip()?;
        let packet = Packet::parse(bytes, fds.into_iter());
        packet.map(Received::Packet).ok_or_else(|| io::Error::other("a malformed packet arrived"))
    }

    /// Discards the next packet and its descriptors. Gives `None` if there is none yet, and false
    /// at the socket's end.
    pub fn skip(&self) -> io::Result<Option<bool>> {
        let control = &mut RecvAncillaryBuffer::default();
        Ok(self.receive_packet(&mut [0], control, RecvFlags::empty())?.map(|got| got.bytes > 0))
    }

    fn receive_packet(
        &self,
        bytes: &mut [u8],
        control: &mut RecvAncillaryBuffer<'_>,
        flags: RecvFlags,
    ) -> io::Result<Option<RecvMsg>> {
        loop {
            match net::recvmsg(&*self.0, &mut [IoSliceMut::new(bytes)], control, flags) {
                // Reported once, ahead of queued packets, if the peer left some of ours unread.
                Err(Errno::CONNRESET | Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(None),
                got => return Ok(Some(got?)),
            }
        }
    }

    /// Shuts down our half, so that the peer receives `End`. We can still receive.
    pub fn shut_down(&self) {
        // This fails only if the peer has gone already.
        let _ = net::shutdown(&*self.0, Shutdown::Write);
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
