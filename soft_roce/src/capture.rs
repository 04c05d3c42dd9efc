//! Writes packets to a pcap file. A socket does not show their IP and UDP headers, so those are
//! rebuilt.

use std::fmt::Display;
use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, BufWriter};
use std::net::IpAddr;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use etherparse::{IpHeaders, IpNumber, Ipv4Header, PacketBuilder};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use tensorlane_base::settings::SOFT_ROCE_PCAP;
use tensorlane_base::{Error, ErrorKind, Result, ensure};
use tensorlane_os::limits::{check_file_size, explain_open};

use crate::icrc::{self, Flow, gid};

const HOPS: u8 = 64;
/// The bytes of a pcap file's header, and of each packet's.
const FILE_HEADER: usize = 24;
const PACKET_HEADER: usize = 16;

pub struct Capture {
    path: PathBuf,
    writer: PcapWriter<BufWriter<File>>,
    len: usize,
    /// The kind of the last error in writing it.
    pub failure: Option<ErrorKind>,
}

impl Capture {
    /// Process 7 writes `run.pcap` as `run.7.pcap`, and after an `exec` as `run.7-2.pcap`.
    pub fn create_for_process(path: &Path) -> Result<Self> {
        let process = std::process::id();
        let mut label = process.to_string();
        for count in 2u32.. {
            if !labelled(path, &label).exists() {
                break;
            }
            label = format!("{process}-{count}");
        }
        Self::create(path, label)
    }

    /// Rank 3 writes `run.pcap` as `run.3.pcap`. It holds the data, so only its owner may read it.
    pub fn create(path: &Path, label: impl Display) -> Result<Self> {
        let is_file = !path.is_dir();
        ensure!(
            is_file,
            InvalidArgument,
            "{SOFT_ROCE_PCAP} is a folder; name a file, such as run.pcap"
        );
        let path = labelled(path, label);
        let open = || {
            check_file_size(FILE_HEADER)?;
            let mut options = OpenOptions::new();
            let file = options.write(true).create(true).truncate(true).mode(0o600).open(&path)?;
            // A file that existed already may have had a wider mode.
            file.set_permissions(Permissions::from_mode(0o600))?;
            let header = PcapHeader { datalink: DataLink::RAW, ..Default::default() };
            let writer = PcapWriter::with_header(BufWriter::new(file), header);
            writer.and_then(|mut it| it.flush().map(|()| it)).map_err(io::Error::other)
        };
        let writer = open().map_err(|cause| unwritable(&path, explain_open(cause)))?;
        Ok(Self { path, writer, len: FILE_HEADER, failure: None })
    }

    /// Records back-to-back datagrams of `segment` bytes. The file is valid after each call.
    #[cold]
    pub fn record(&mut self, flow: Flow, bytes: &[u8], segment: usize) -> Result<()> {
        let written = self.write(flow, bytes, segment);
        let written = written.map_err(|cause| unwritable(&self.path, cause));
        written.inspect_err(|error| self.failure = Some(error.kind()))
    }

    fn write(&mut self, flow: Flow, bytes: &[u8], segment: usize) -> io::Result<()> {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        for datagram in bytes.chunks(segment) {
            let ip = match (flow.from.ip(), flow.to.ip()) {
                (IpAddr::V4(from), IpAddr::V4(to)) => {
                    let header = Ipv4Header {
                        identification: icrc::verify(flow, datagram).map_or(0, |it| it.1),
                        dont_fragment: true,
                        time_to_live: HOPS,
                        protocol: IpNumber::UDP,
                        source: from.octets(),
                        destination: to.octets(),
                        ..Default::default()
                    };
                    PacketBuilder::ip(IpHeaders::Ipv4(header, Default::default()))
                }
                (from, to) => PacketBuilder::ipv6(gid(from).octets(), gid(to).octets(), HOPS),
            };
            let mut whole = Vec::new();
            let udp = ip.udp(flow.from.port(), flow.to.port());
            udp.write(&mut whole, datagram).map_err(io::Error::other)?;
            self.len += PACKET_HEADER + whole.len();
            check_file_size(self.len)?;
            let packet = PcapPacket::new(time, whole.len() as u32, whole);
            self.writer
                .write_packet(&packet.map_err(io::Error::other)?)
                .map_err(io::Error::other)?;
        }
        self.writer.flush().map_err(io::Error::other)
    }
}

fn labelled(path: &Path, label: impl Display) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{label}."));
    name.push(path.extension().unwrap_or("pcap".as_ref()));
    path.with_file_name(name)
}

fn unwritable(path: &Path, cause: io::Error) -> Error {
    let is_limit = cause.kind() == io::ErrorKind::QuotaExceeded;
    let kind = if is_limit { ErrorKind::ResourceExhausted } else { ErrorKind::FailedPrecondition };
    Error::new(kind, format_args!("cannot write {} for {SOFT_ROCE_PCAP}: {cause}", path.display()))
}
