//! The fuzz targets for what comes from the network, and their seeds: one packet for the parser, a
//! run of packets for a live machine, and a run of messages for connection management.
#![allow(unsafe_code)]

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::ptr::NonNull;
use std::time::Duration;

use crate::batch::{Batch, MAX_SEGMENTS};
use crate::cm::mad::{Answered, Mad, Message};
use crate::cm::{CmEvent, Manager, Parameters, Request};
use crate::engine::{
    Access, Buffer, CompletionQueue, Machine, MemoryRegion, Operation, QpAttributes, QpInit,
    QpState, ReceiveQueue, ReceiveRequest, SendRequest, Sge,
};
use crate::icrc::{self, Flow};
use crate::packet::{self, Atomic, Body, MIN_MTU, PORT, Packet, Part, Psn, RemoteRange, Syndrome};

const END: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, PORT));
const FLOW: Flow = Flow { from: END, to: END };
const WHOLE: Part = Part { first: true, last: true };
const RELIABLE: u32 = 2;
const UNRELIABLE: u32 = 3;
/// The machine's memory is five blocks of this size. The second may be written, and has the key
/// `WRITABLE`. The fourth may only be read. The others are in no region.
const BLOCK: usize = 1024;
const WRITABLE: u32 = 1;
const READABLE: u32 = 2;

/// Panics unless `bytes`, taken both as a datagram and as a packet, are refused or read soundly.
pub fn check_packet(bytes: &[u8]) -> bool {
    if let Some((packet, identification)) = icrc::verify(FLOW, bytes) {
        assert!(bytes.ends_with(&icrc::compute(FLOW, identification, packet).to_le_bytes()));
    }
    packet::check(bytes)
}

fn emit(dest_qpn: u32, psn: usize, body: Body) -> Vec<u8> {
    let mut bytes = Vec::new();
    Packet::new(dest_qpn, Psn::new(psn as u32), body).emit(&mut bytes);
    bytes
}

fn with_crc(packet: &[u8], identification: u16) -> Vec<u8> {
    [packet, &icrc::compute(FLOW, identification, packet).to_le_bytes()].concat()
}

/// Runs of packets that the machine of [`check_traffic`] accepts, each with its queue pair. Between
/// them they have every opcode.
fn runs() -> Vec<(u32, Vec<Body<'static>>)> {
    const FULL: &[u8] = &[7; MIN_MTU];
    let parts =
        [(true, false), (false, false), (false, true)].map(|(first, last)| Part { first, last });
    let range = |rkey, len| RemoteRange { address: 8, rkey, len };
    let atomic = |operation| Body::Atomic { address: 16, rkey: WRITABLE, operation };
    let datagram =
        |immediate| Body::Datagram { qkey: 0, source_qpn: 9, immediate, payload: b"hello" };
    let mut runs = vec![
        (RELIABLE, vec![Body::Read(range(READABLE, 600)), Body::Read(range(WRITABLE, 0))]),
        (
            RELIABLE,
            vec![atomic(Atomic::FetchAdd(3)), atomic(Atomic::CompareSwap { compare: 3, swap: 4 })],
        ),
        (UNRELIABLE, vec![datagram(None), datagram(Some(1))]),
    ];
    for immediate in [None, Some(0x102)] {
        let send = |part: Part| Body::Send {
            part,
            immediate: immediate.filter(|_| part.last),
            payload: FULL,
        };
        let write = |part: Part, len| Body::Write {
            part,
            range: part.first.then_some(range(WRITABLE, len)),
            immediate: immediate.filter(|_| part.last),
            payload: FULL,
        };
        runs.push((RELIABLE, parts.into_iter().chain([WHOLE]).map(send).collect()));
        let writes = parts.into_iter().map(|part| write(part, 3 * MIN_MTU));
        runs.push((RELIABLE, writes.chain([write(WHOLE, MIN_MTU)]).collect()));
    }
    let mut answers = Vec::from(parts.map(|part| Body::Response { part, msn: 0, payload: FULL }));
    answers.push(Body::AtomicAcknowledge { msn: 2, original: 5 });
    answers.push(Body::Acknowledge { syndrome: Syndrome::Ack, msn: 3 });
    answers.push(Body::Acknowledge { syndrome: Syndrome::NotReady(4), msn: 3 });
    runs.push((RELIABLE, answers));
    runs
}

/// One of each opcode that we send, and a SEND with its CRC, as it is in a datagram.
pub fn packet_seeds() -> Vec<Vec<u8>> {
    let mut bodies = Vec::from_iter(runs().into_iter().flat_map(|(_, bodies)| bodies));
    bodies.push(Body::Response { part: WHOLE, msn: 3, payload: b"end" });
    bodies.push(Body::Acknowledge { syndrome: Syndrome::AccessError, msn: 3 });
    let mut seeds = Vec::from_iter(bodies.into_iter().map(|body| emit(RELIABLE, 100, body)));
    let send = Body::Send { part: WHOLE, immediate: None, payload: b"an offer." };
    seeds.push(with_crc(&emit(RELIABLE, 100, send), 77));
    seeds
}

/// Packets, each after a byte that gives its length in words.
pub fn traffic_seeds() -> Vec<Vec<u8>> {
    let join = |(qpn, bodies): (u32, Vec<Body>)| {
        let mut psn = 0;
        let mut bytes = Vec::new();
        for body in bodies {
            let packet = emit(qpn, psn, body);
            psn += if let Body::Read(range) = body {
                packet::packets_for(range.len, MIN_MTU)
            } else {
                1
            };
            bytes.push((packet.len() / 4) as u8);
            bytes.extend(packet);
        }
        bytes
    };
    runs().into_iter().map(join).collect()
}

/// A machine with a queue pair of each kind and receives for both. The reliable one has a READ, an
/// atomic and two SENDs in flight.
///
/// # Safety
///
/// `memory` must have five blocks, and outlive the machine with no reference to it.
unsafe fn busy_machine(memory: NonNull<u8>) -> Machine {
    let mut machine = Machine::new(1 << 20);
    for (key, block, access) in [(WRITABLE, 1, Access::all()), (READABLE, 3, Access::REMOTE_READ)] {
        // SAFETY: the caller's promise.
        let region = unsafe {
            let bytes = NonNull::slice_from_raw_parts(memory.add(block * BLOCK), BLOCK);
            MemoryRegion::new(bytes, 0, 0, access, None)
        };
        machine.shared.memory.insert(key, region);
    }
    let list =
        |len: usize| [0, len / 2].map(|at| Sge { address: at as u64, len: len / 2, key: WRITABLE });
    let cq = machine.shared.completion_queues.insert(CompletionQueue::new(8));
    let attributes = QpAttributes {
        flow: FLOW,
        access: Access::all(),
        max_reads: 4,
        max_dest_reads: 4,
        rnr_retries: Some(1),
        ..QpAttributes::default()
    };
    for qpn in [RELIABLE, UNRELIABLE] {
        let receive_queue = machine.shared.receive_queues.insert(ReceiveQueue::new(0, 4, false));
        let is_reliable = qpn == RELIABLE;
        machine.create(
            qpn,
            QpInit {
                is_reliable,
                domain: 0,
                send_cq: cq,
                recv_cq: cq,
                receive_queue,
                send_depth: 4,
            },
        );
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            machine.modify(qpn, state, &attributes);
        }
        for id in 0..4 {
            let request = ReceiveRequest { id, buffer: list(BLOCK)[..].into() };
            machine.post_receive(qpn, request).expect("there is room");
        }
    }
    for (operation, len) in [
        (Operation::Read { address: 0, rkey: 0 }, 3 * MIN_MTU),
        (Operation::Atomic { address: 0, rkey: 0, operation: Atomic::FetchAdd(1) }, 8),
        (Operation::Send { immediate: None }, 8),
        (Operation::Send { immediate: None }, 8),
    ] {
        let buffer = Buffer::Registered(list(len)[..].into());
        let request = SendRequest {
            id: 0,
            operation,
            buffer,
            signalled: true,
            solicited: false,
            fenced: false,
        };
        machine.post_send(RELIABLE, request).expect("there is room");
    }
    machine
}

fn drain(machine: &mut Machine) {
    let mut batch = Batch::new(MAX_SEGMENTS);
    while machine.poll_transmit(&mut batch) {
        batch.clear();
    }
}

/// Gives a machine these packets, with right CRCs. Panics if it writes to memory that was not
/// registered for that. Says whether it refused none.
pub fn check_traffic(mut bytes: &[u8]) -> bool {
    let mut memory = vec![0u64; 5 * BLOCK / 8];
    // SAFETY: the memory is not used again until the machine has been dropped.
    let mut machine = unsafe { busy_machine(NonNull::from(&mut memory[..]).cast()) };
    drain(&mut machine);
    while let Some((&words, rest)) = bytes.split_first()
        && let Some((packet, rest)) = rest.split_at_checked(4 * usize::from(words.max(3)))
    {
        machine.handle_datagram(0, FLOW, &with_crc(packet, 0));
        bytes = rest;
        // A reserved byte says what happens before the next packet.
        if packet[4] & 1 == 0 {
            drain(&mut machine);
        }
        if packet[4] & 2 != 0 {
            machine.shared.now += Duration::from_secs(1);
            machine.handle_timeout();
        }
        while packet[4] & 4 == 0 && machine.poll(0).is_some() {}
    }
    drain(&mut machine);
    let counters = machine.shared.counters;
    [RELIABLE, UNRELIABLE].into_iter().for_each(|qpn| machine.destroy(qpn));
    drop(machine);
    let mut others = memory.chunks(BLOCK / 8).enumerate().filter(|(block, _)| *block != 1);
    assert!(others.all(|(_, words)| words.iter().all(|&word| word == 0)), "memory was overwritten");
    bytes.is_empty() && counters.refused + counters.out_of_order == 0
}

fn request() -> Request {
    Request {
        source: END,
        destination: END,
        mtu: 1024,
        ack_timeout: 17,
        retry_count: 7,
        traffic_class: 0,
        parameters: Parameters::default(),
    }
}

/// Runs of messages for a manager whose connection 1 has sent its request.
pub fn management_seeds() -> Vec<Vec<u8>> {
    let reject =
        Message::Reject { answered: Answered::Request, reason: 8, private_data: Vec::new() };
    let reply = Message::Reply(Parameters::default());
    let runs = [
        (2, vec![Message::Request(request()), Message::ReadyToUse, Message::Disconnect { qpn: 0 }]),
        (1, vec![Message::Received(Answered::Request), reply, Message::DisconnectReply]),
        (1, vec![reject]),
    ];
    let join = |(receiver_id, messages): (u32, Vec<Message>)| {
        let emit = |message| Mad { transaction: 1, sender_id: 7, receiver_id, message }.emit(FLOW);
        messages.into_iter().flat_map(emit).collect()
    };
    runs.map(join).into()
}

/// Gives a manager these messages. Panics if it sends one that cannot be read, or keeps a timer for
/// ever. Says whether it took them all.
pub fn check_management(bytes: &[u8]) -> bool {
    let mut manager = Manager::new(1..1000, 1);
    manager.connect(FLOW, request());
    let mut is_accepted = true;
    for message in bytes.chunks(256) {
        is_accepted &= manager.handle(FLOW, false, message);
        while let Some((id, event)) = manager.events.pop_front() {
            match event {
                CmEvent::Requested(_, request) => manager.accept(id, request.parameters),
                _ => manager.establish(id),
            };
        }
    }
    manager.disconnect_all();
    while let Some(deadline) = manager.deadline() {
        assert!(deadline < Duration::from_secs(10));
        manager.now = deadline;
        manager.handle_timeout();
    }
    assert!(manager.outbox.iter().all(|(_, bytes)| Mad::parse(bytes).is_some()));
    is_accepted
}
