//! The messages of connection management, as management datagrams (12.6, 13.4). A request names
//! its service by IP address and port, as in annex A11.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::icrc::{Flow, gid};
use crate::packet::{HOPS, NUMBER_MASK, PARTITION};

const LEN: usize = 256;
const HEADER: usize = 24;
/// The base version, the class of connection management, its version, and the method Send.
const PREAMBLE: [u8; 4] = [1, 7, 2, 3];
/// The upper part of a service id whose port is in TCP's space.
const TCP_SERVICE: u64 = 0x0106 << 16;
/// We answer within 4.096 µs × 2^20, which is about 4 s, and may be asked 15 times.
const RESPONSE_TIMEOUT: u8 = 20;
const MAX_RETRIES: u8 = 15;
/// After an MRA we may take 4.096 µs × 2^24, which is about a minute.
const SERVICE_TIMEOUT: u8 = 24;
const PERMISSIVE_LID: [u8; 2] = [0xff; 2];

/// The most private data in a request, a reply and a rejection.
pub const MAX_REQUEST_DATA: usize = 56;
/// See [`MAX_REQUEST_DATA`].
pub const MAX_REPLY_DATA: usize = 196;
/// See [`MAX_REQUEST_DATA`].
pub const MAX_REJECT_DATA: usize = 148;

/// What one end tells the other of its queue pair.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parameters {
    /// Its number.
    pub qpn: u32,
    /// The sequence number that it expects first.
    pub psn: u32,
    /// The most READs and atomics that it serves at once.
    pub responder_resources: u8,
    /// The most that it asks for at once.
    pub initiator_depth: u8,
    /// How often the other end is to retry after an RNR NAK.
    pub rnr_retry_count: u8,
    /// Whether it has a shared receive queue.
    pub srq: bool,
    /// Whether it has end-to-end flow control.
    pub flow_control: bool,
    /// The program's own bytes. They arrive padded with zeros to the message's limit.
    pub private_data: Vec<u8>,
}

/// A request for a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The requester's address and port.
    pub source: SocketAddr,
    /// The listener's.
    pub destination: SocketAddr,
    /// The path MTU in bytes.
    pub mtu: usize,
    /// Both ends' ACK timeout, as a queue pair's attribute has it.
    pub ack_timeout: u8,
    /// Both ends' retry count.
    pub retry_count: u8,
    /// The path's traffic class.
    pub traffic_class: u8,
    /// The requester's queue pair.
    pub parameters: Parameters,
}

/// The message that a rejection or an MRA answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answered {
    Request,
    Reply,
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    Request(Request),
    /// A request for another transport service or port space, or one whose fields make no sense.
    UnservedRequest,
    /// An MRA: the message has come, and its answer will take longer.
    Received(Answered),
    Reject {
        answered: Answered,
        reason: u16,
        private_data: Vec<u8>,
    },
    Reply(Parameters),
    ReadyToUse,
    Disconnect {
        qpn: u32,
    },
    DisconnectReply,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mad {
    pub transaction: u64,
    /// The sender's id for the connection, and the receiver's, which is 0 until it is known.
    pub sender_id: u32,
    pub receiver_id: u32,
    pub message: Message,
}

/// What follows the header, with its fields at the offsets of the specification's tables.
struct Data([u8; LEN - HEADER]);

impl Data {
    fn bytes<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[at + index])
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_be_bytes(self.bytes(at))
    }

    /// A field of 24 bits.
    fn number(&self, at: usize) -> u32 {
        self.word(at) >> 8
    }

    fn put(&mut self, at: usize, bytes: &[u8]) {
        self.0[at..at + bytes.len()].copy_from_slice(bytes);
    }

    fn put_number(&mut self, at: usize, number: u32) {
        self.put(at, &(number & NUMBER_MASK).to_be_bytes()[1..]);
    }

    fn answered(&self) -> Answered {
        match self.0[8] >> 6 {
            0 => Answered::Request,
            1 => Answered::Reply,
            _ => Answered::Other,
        }
    }

    fn request(&self) -> Option<Request> {
        let service = u64::from_be_bytes(self.bytes(8));
        let is_reliable = self.0[43] >> 1 & 3 == 0;
        let mtu_code = self.0[50] >> 4;
        let is_served = service >> 16 << 16 == TCP_SERVICE && is_reliable && self.0[140] >> 4 == 0;
        if !is_served || !(1..=5).contains(&mtu_code) {
            return None;
        }
        let ip = |at: usize| match self.0[141] >> 4 {
            4 => Some(IpAddr::from(Ipv4Addr::from(self.bytes::<4>(at + 12)))),
            6 => Some(IpAddr::from(Ipv6Addr::from(self.bytes::<16>(at)))),
            _ => None,
        };
        Some(Request {
            source: SocketAddr::new(ip(144)?, u16::from_be_bytes(self.bytes(142))),
            destination: SocketAddr::new(ip(160)?, service as u16),
            mtu: 128 << mtu_code,
            ack_timeout: self.0[95] >> 3,
            retry_count: self.0[47] & 7,
            traffic_class: self.0[92],
            parameters: Parameters {
                qpn: self.number(32),
                psn: self.number(44),
                responder_resources: self.0[35],
                initiator_depth: self.0[39],
                rnr_retry_count: self.0[50] & 7,
                srq: self.0[51] & 8 != 0,
                flow_control: self.0[43] & 1 != 0,
                private_data: self.0[176..].to_vec(),
            },
        })
    }

    fn put_request(&mut self, flow: Flow, request: &Request) {
        let parameters = &request.parameters;
        self.put(8, &(TCP_SERVICE | u64::from(request.destination.port())).to_be_bytes());
        self.put(16, &node_guid(flow.from.ip()).to_be_bytes());
        self.put_number(32, parameters.qpn);
        self.0[35] = parameters.responder_resources;
        self.0[39] = parameters.initiator_depth;
        self.0[43] = RESPONSE_TIMEOUT << 3 | u8::from(parameters.flow_control);
        self.put_number(44, parameters.psn);
        self.0[47] = RESPONSE_TIMEOUT << 3 | request.retry_count.min(7);
        self.put(48, &PARTITION.to_be_bytes());
        self.0[50] = (request.mtu.ilog2() as u8 - 7) << 4 | parameters.rnr_retry_count.min(7);
        self.0[51] = MAX_RETRIES << 4 | u8::from(parameters.srq) << 3;
        self.put(52, &PERMISSIVE_LID);
        self.put(54, &PERMISSIVE_LID);
        self.put(56, &gid(flow.from.ip()).octets());
        self.put(72, &gid(flow.to.ip()).octets());
        self.0[92] = request.traffic_class;
        self.0[93] = HOPS;
        self.0[95] = request.ack_timeout << 3;
        self.0[141] = if request.destination.is_ipv4() { 4 << 4 } else { 6 << 4 };
        self.put(142, &request.source.port().to_be_bytes());
        for (at, address) in [(144, request.source), (160, request.destination)] {
            match address.ip() {
                IpAddr::V4(ip) => self.put(at + 12, &ip.octets()),
                IpAddr::V6(ip) => self.put(at, &ip.octets()),
            }
        }
        self.put(176, &parameters.private_data);
    }

    fn reply(&self) -> Parameters {
        Parameters {
            qpn: self.number(12),
            psn: self.number(20),
            responder_resources: self.0[24],
            initiator_depth: self.0[25],
            rnr_retry_count: self.0[27] >> 5,
            srq: self.0[27] & 0x10 != 0,
            flow_control: self.0[26] & 1 != 0,
            private_data: self.0[36..].to_vec(),
        }
    }

    fn put_reply(&mut self, flow: Flow, parameters: &Parameters) {
        self.put_number(12, parameters.qpn);
        self.put_number(20, parameters.psn);
        self.0[24] = parameters.responder_resources;
        self.0[25] = parameters.initiator_depth;
        self.0[26] = parameters.flow_control.into();
        self.0[27] = parameters.rnr_retry_count.min(7) << 5 | u8::from(parameters.srq) << 4;
        self.put(28, &node_guid(flow.from.ip()).to_be_bytes());
        self.put(36, &parameters.private_data);
    }
}

/// The GUID of the device whose port has this address. Its first byte marks it as locally assigned.
pub fn node_guid(address: IpAddr) -> u64 {
    0x02 << 56 | gid(address).to_bits() as u64 & (u64::MAX >> 8)
}

impl Mad {
    /// `None` if it is not a message that we know.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (header, data) = bytes.split_first_chunk::<HEADER>()?;
        let data = Data(data.try_into().ok().filter(|_| header.starts_with(&PREAMBLE))?);
        let message = match u16::from_be_bytes([header[16], header[17]]) {
            0x10 => data.request().map_or(Message::UnservedRequest, Message::Request),
            0x11 => Message::Received(data.answered()),
            0x12 => Message::Reject {
                answered: data.answered(),
                reason: u16::from_be_bytes(data.bytes(10)),
                private_data: data.0[84..].to_vec(),
            },
            0x13 => Message::Reply(data.reply()),
            0x14 => Message::ReadyToUse,
            0x15 => Message::Disconnect { qpn: data.number(8) },
            0x16 => Message::DisconnectReply,
            _ => return None,
        };
        let is_request = matches!(message, Message::Request(_) | Message::UnservedRequest);
        Some(Self {
            transaction: u64::from_be_bytes(*header[8..].first_chunk()?),
            sender_id: data.word(0),
            receiver_id: if is_request { 0 } else { data.word(4) },
            message,
        })
    }

    /// Its private data must be within the limit of its message.
    pub fn emit(&self, flow: Flow) -> Vec<u8> {
        let mut data = Data([0; LEN - HEADER]);
        data.put(0, &self.sender_id.to_be_bytes());
        data.put(4, &self.receiver_id.to_be_bytes());
        let attribute: u16 = match &self.message {
            Message::Request(request) => {
                data.put_request(flow, request);
                0x10
            }
            Message::UnservedRequest => 0x10,
            &Message::Received(answered) => {
                data.put(8, &[(answered as u8) << 6, SERVICE_TIMEOUT << 3]);
                0x11
            }
            Message::Reject { answered, reason, private_data } => {
                data.0[8] = (*answered as u8) << 6;
                data.put(10, &reason.to_be_bytes());
                data.put(84, private_data);
                0x12
            }
            Message::Reply(parameters) => {
                data.put_reply(flow, parameters);
                0x13
            }
            Message::ReadyToUse => 0x14,
            &Message::Disconnect { qpn } => {
                data.put_number(8, qpn);
                0x15
            }
            Message::DisconnectReply => 0x16,
        };
        let transaction = self.transaction.to_be_bytes();
        [&PREAMBLE[..], &[0; 4], &transaction, &attribute.to_be_bytes(), &[0; 6], &data.0].concat()
    }
}
