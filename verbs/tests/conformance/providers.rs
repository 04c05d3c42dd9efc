//! The providers. One line enrols each in every case.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use tensorlane_base::settings::Faults;
use tensorlane_base::{Rank, Result, Settings, Transport};
use tensorlane_transport::{Provider, Shm, Tcp};
use tensorlane_verbs::{ibv, roce};

use crate::harness::settings;
use crate::skip::{has_rdma, skip};

const IPV4: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const IPV6: IpAddr = IpAddr::V6(Ipv6Addr::LOCALHOST);

enrol!(shm, |rank, max_read| Box::new(Shm::new(rank, max_read).unwrap()));
enrol!(
    verbs,
    |rank, max_read| Box::new(ibv::provider(rank, &settings(max_read)).unwrap()),
    has_rdma()
);
enrol!(tcp, |rank, max_read| Box::new(Tcp::new(rank, IPV4, &settings(max_read)).unwrap()));
enrol!(soft_roce, |rank, max_read| {
    Box::new(roce::provider(rank, IPV4, &settings(max_read)).unwrap())
});
enrol!(tcp_over_ipv6, |rank, max_read| Box::new(
    Tcp::new(rank, IPV6, &settings(max_read)).unwrap()
));
enrol!(soft_roce_over_a_bad_ipv6_network, |rank, max_read| {
    let mut settings = settings(max_read);
    let faults =
        Faults { drop: 0.01, duplicate: 0.01, reorder: 0.01, delay: 0.001, corrupt: 0.01, seed: 1 };
    settings.soft_roce.faults = Some(faults);
    settings.rdma.mtu = 1024;
    Box::new(roce::provider(rank, IPV6, &settings).unwrap())
});
enrol!(ofi, on_libfabric, has_libfabric());

#[path = "ofi.rs"]
mod only_ofi;

fn ofi_settings(max_read: usize) -> Settings {
    Settings { transport: Some(Transport::Ofi), ..settings(max_read) }
}

/// On whichever library and provider the environment gives it.
fn on_libfabric(rank: Rank, max_read: usize) -> Box<dyn Provider> {
    on_libfabric_with(rank, ofi_settings(max_read))
}

fn on_libfabric_with(rank: Rank, settings: Settings) -> Box<dyn Provider> {
    tensorlane_transport::ofi::provider(rank, IPV4.into(), &settings).unwrap()
}

/// Skips the test unless libfabric is installed.
fn has_libfabric() -> bool {
    static SURVEY: LazyLock<Result<Vec<String>>> =
        LazyLock::new(|| tensorlane_transport::ofi::survey(&ofi_settings(1)));
    SURVEY.as_ref().inspect_err(|why| skip(&why.to_string())).is_ok()
}
