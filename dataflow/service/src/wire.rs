//! gRPC's message framing: a compression flag, a length, and the protobuf bytes.

#[allow(clippy::all)]
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/tensorflow.rs"));
}

use std::sync::LazyLock;
use std::time::Duration;

use prost::bytes::Bytes;
use prost::encoding::{WireType, encode_key, encode_varint};
use prost::{Message, Name};
use prost_reflect::DescriptorPool;
use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_formats::proto::tensor_to_proto;
use tensorlane_tensor::Tensor;

/// Protobuf's limit on the size of a message.
const MAX_MESSAGE: usize = i32::MAX as usize;
pub const PREFIX: usize = 5;
/// A tensor of at least this many bytes is written to the socket from its own memory.
const ZERO_COPY_BYTES: usize = 16 << 10;

static SCHEMA: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let schema = include_bytes!(concat!(env!("OUT_DIR"), "/schema.bin"));
    DescriptorPool::decode(schema.as_slice()).expect("build.rs wrote a valid schema")
});

pub fn decode<M: Message + Name + Default>(bytes: Bytes) -> Result<M> {
    let schema = SCHEMA.get_message_by_name(&M::full_name()).expect("master.proto defines it");
    tensorlane_formats::proto::decode(bytes, &schema)
}

/// Reads a `grpc-timeout` header.
pub fn parse_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

/// A partly received request. Its buffer grows with the data received, not with the length that the
/// prefix claims.
pub enum Inbound {
    Empty,
    /// Most requests arrive in one chunk, which is not copied.
    One(Bytes),
    Joined(Vec<u8>),
}

impl Inbound {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Empty => &[],
            Self::One(bytes) => bytes,
            Self::Joined(bytes) => bytes,
        }
    }

    /// The number of bytes still to come. `None` until the prefix has arrived.
    fn missing(&self) -> Result<Option<usize>> {
        let Some((&[compressed, len @ ..], rest)) = self.bytes().split_first_chunk::<PREFIX>()
        else {
            return Ok(None);
        };
        ensure!(compressed == 0, Unimplemented, "compressed requests are not supported");
        let len = u32::from_be_bytes(len) as usize;
        check_length("request", len)?;
        ensure!(rest.len() <= len, InvalidArgument, "a call takes only one request");
        Ok(Some(len - rest.len()))
    }

    pub fn add(&mut self, data: Bytes) -> Result<()> {
        let have = self.bytes().len();
        let missing = self.missing()?;
        match self {
            _ if data.is_empty() => {}
            Self::Empty => *self = Self::One(data),
            Self::One(_) | Self::Joined(_) => {
                let (mut joined, first) = match std::mem::replace(self, Self::Empty) {
                    Self::Joined(joined) => (joined, Bytes::new()),
                    Self::One(first) => (Vec::new(), first),
                    Self::Empty => Default::default(),
                };
                if have + data.len() > joined.capacity() {
                    let more = missing.unwrap_or(0).min(have.max(4 << 20)).max(data.len());
                    joined.try_reserve_exact(first.len() + more).map_err(|_| {
                        error!(ResourceExhausted, "no memory for a request of over {have} bytes")
                    })?;
                }
                joined.extend_from_slice(&first);
                joined.extend_from_slice(&data);
                *self = Self::Joined(joined);
            }
        }
        self.missing().map(drop)
    }

    pub fn finish(self) -> Result<Bytes> {
        match (self.missing()?, self) {
            (Some(0), Self::One(bytes)) => Ok(bytes.slice(PREFIX..)),
            (Some(0), Self::Joined(bytes)) => Ok(Bytes::from(bytes).slice(PREFIX..)),
            _ => bail!(InvalidArgument, "the request is cut short"),
        }
    }
}

fn check_length(what: &str, len: usize) -> Result<()> {
    let fits = len <= MAX_MESSAGE;
    ensure!(
        fits,
        ResourceExhausted,
        "the {what} takes {len} bytes, and the limit is {MAX_MESSAGE}"
    );
    Ok(())
}

/// A response that is built in parts. Protobuf accepts fields in any order, so fetches are simply
/// appended.
pub struct Reply {
    /// Each large tensor's content, preceded by the encoded bytes that come before it.
    parts: Vec<(Vec<u8>, Bytes)>,
    tail: Vec<u8>,
}

impl Reply {
    pub fn of(message: &impl Message) -> Self {
        let mut tail = vec![0; PREFIX];
        tail.extend(message.encode_to_vec());
        Self { parts: Vec::new(), tail }
    }

    /// Adds to field 1 a `NamedTensorProto` or, with no name, a `TensorProto`.
    pub fn fetch(&mut self, name: Option<&str>, tensor: &Tensor) {
        fn open(field: u32, len: usize, out: &mut Vec<u8>) {
            encode_key(field, WireType::LengthDelimited, out);
            encode_varint(len as u64, out);
        }
        let mut proto = tensor_to_proto(tensor);
        let content = std::mem::take(&mut proto.tensor_content);
        let mut head = proto.encode_to_vec();
        let mut named = Vec::new();
        if !content.is_empty() {
            open(4, content.len(), &mut head);
        }
        if let Some(name) = name {
            open(1, name.len(), &mut named);
            named.extend_from_slice(name.as_bytes());
            open(2, head.len() + content.len(), &mut named);
        }
        open(1, named.len() + head.len() + content.len(), &mut self.tail);
        self.tail.extend_from_slice(&named);
        self.tail.extend_from_slice(&head);
        if content.len() < ZERO_COPY_BYTES {
            self.tail.extend_from_slice(&content);
        } else {
            self.parts.push((std::mem::take(&mut self.tail), content));
        }
    }

    pub fn finish(mut self) -> Result<Vec<Bytes>> {
        self.parts.push((self.tail, Bytes::new()));
        let len = self.parts.iter().map(|it| it.0.len() + it.1.len()).sum::<usize>() - PREFIX;
        check_length("response", len)?;
        self.parts[0].0[1..PREFIX].copy_from_slice(&(len as u32).to_be_bytes());
        let parts = self.parts.into_iter().flat_map(|(head, content)| [head.into(), content]);
        Ok(parts.filter(|part| !part.is_empty()).collect())
    }
}

#[cfg(test)]
mod tests {
    use tensorlane_base::ErrorKind::*;

    use super::*;

    fn receive(bytes: &[u8], piece: usize) -> Result<Bytes> {
        let mut inbound = Inbound::Empty;
        bytes.chunks(piece).try_for_each(|it| inbound.add(Bytes::copy_from_slice(it)))?;
        inbound.finish()
    }

    #[test]
    fn a_request_is_one_whole_message_however_it_is_cut() {
        for piece in 1..10 {
            assert_eq!(receive(b"\0\0\0\0\x03abc", piece).unwrap(), b"abc"[..]);
            assert_eq!(receive(&[0; 5], piece).unwrap(), b""[..]);
            for (bytes, kind) in [
                (&b""[..], InvalidArgument),
                (b"\0\0\0", InvalidArgument),
                (b"\0\x7f\xff\xff\xffab", InvalidArgument),
                (b"\0\0\0\0\x01ab", InvalidArgument),
                (b"\0\x80\0\0\0", ResourceExhausted),
                (b"\x01\0\0\0\0", Unimplemented),
            ] {
                assert_eq!(receive(bytes, piece).unwrap_err().kind(), kind, "{bytes:?}");
            }
        }
    }

    #[test]
    fn a_large_fetch_is_not_copied_and_the_parts_make_a_message() {
        let large = Tensor::from_slice([ZERO_COPY_BYTES], &[7u8; ZERO_COPY_BYTES]).unwrap();
        let tensors = [Tensor::scalar(1f32), large.clone(), Tensor::scalar(2i64)];
        let mut reply = Reply::of(&proto::Empty {});
        tensors.iter().for_each(|tensor| reply.fetch(Some("x:0"), tensor));
        let parts = reply.finish().unwrap();
        assert_eq!(parts[1].as_ptr(), large.as_bytes().unwrap().as_ptr());

        let mut want = Vec::new();
        for tensor in &tensors {
            let tensor = tensor_to_proto(tensor).encode_to_vec().into();
            let named = proto::NamedTensorProto { name: "x:0".into(), tensor };
            prost::encoding::message::encode(1, &named, &mut want);
        }
        assert_eq!(receive(&parts.concat(), 1000).unwrap(), want);
    }

    #[test]
    fn timeouts() {
        let parsed = ["2H", "1500m", "7n", "", "S", "5", "-1S"].map(parse_timeout);
        let want = [7_200_000_000_000, 1_500_000_000, 7].map(|it| Some(Duration::from_nanos(it)));
        assert_eq!((&parsed[..3], &parsed[3..]), (&want[..], &[None; 4][..]));
    }
}
