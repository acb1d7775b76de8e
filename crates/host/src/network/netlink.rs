//! Links, addresses and routes in one namespace. Each call may be repeated harmlessly.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Mutex,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use base::lock;
use futures_util::{FutureExt, TryStreamExt, future::BoxFuture};
use ipnet::IpNet;
use model::network::near_mac;
use nix::errno::Errno;
use rtnetlink::{
    Error, Handle, LinkBridge, LinkBridgePort, LinkUnspec, LinkVeth, RouteMessageBuilder,
    packet_route::{
        AddressFamily,
        link::{
            InfoBridgePort, InfoData, InfoKind, InfoPortData, InfoVeth, LinkAttribute, LinkFlags, LinkInfo,
            LinkMessage,
        },
        neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState},
        route::RouteScope,
        rule::RuleAction,
    },
};

use super::Netns;

const PATIENCE: Duration = Duration::from_secs(20);

pub struct Netlink(Handle, Mutex<BoxFuture<'static, ()>>);

#[derive(Debug, Clone, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub is_bridge: bool,
    pub is_up: bool,
    /// It is an isolated port of a bridge.
    pub is_isolated: bool,
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let is_up = message.header.flags.contains(LinkFlags::Up);
        let mut link = Self { index: message.header.index, is_up, ..Self::default() };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::LinkInfo(info) => {
                    link.is_bridge = info.contains(&LinkInfo::Kind(InfoKind::Bridge));
                    link.is_isolated = info.iter().any(|part| {
                        matches!(part, LinkInfo::PortData(InfoPortData::BridgePort(port)) if port.contains(&InfoBridgePort::Isolated(true)))
                    });
                }
                _ => {}
            }
        }
        link
    }
}

fn errno(error: &Error) -> Option<Errno> {
    match error {
        Error::NetlinkError(message) => Some(Errno::from_raw(-message.raw_code())),
        _ => None,
    }
}

impl Netlink {
    /// For the calling thread's namespace.
    pub fn here() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
        Ok(Self(handle, Mutex::new(connection.fuse().boxed())))
    }

    /// Waits for a request. `None` means that it failed with `tolerated`.
    ///
    /// The kernel does the work within the call that sends it, so this thread drives the connection, and no async one.
    fn finish<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
        tolerated: Errno,
    ) -> Result<Option<T>> {
        let mut connection = lock(&self.1);
        let answered = async {
            tokio::select! {
                biased;
                answer = request => answer,
                () = &mut *connection => Err(Error::RequestFailed),
            }
        };
        let runtime = tokio::runtime::Handle::current();
        match runtime.block_on(tokio::time::timeout(PATIENCE, answered)).context("netlink did not answer")? {
            Ok(value) => Ok(Some(value)),
            Err(error) => match errno(&error) {
                Some(errno) if errno == tolerated => Ok(None),
                Some(errno) => Err(anyhow!(errno.desc())),
                None => Err(error.into()),
            },
        }
    }

    fn change(
        &self,
        what: std::fmt::Arguments<'_>,
        request: impl Future<Output = Result<(), Error>>,
    ) -> Result<()> {
        self.finish(request, Errno::EEXIST).map(drop).with_context(|| format!("cannot {what}"))
    }

    pub fn inside(namespace: &Netns) -> Result<Self> {
        namespace.enter(Self::here)
    }

    fn link(&self, name: &str) -> Result<Option<LinkMessage>> {
        let mut links = std::pin::pin!(self.0.link().get().match_name(name).execute());
        Ok(self
            .finish(links.try_next(), Errno::ENODEV)
            .with_context(|| format!("cannot look up the link {name}"))?
            .flatten())
    }

    fn index(&self, name: &str) -> Result<u32> {
        Ok(self.link(name)?.with_context(|| format!("the link {name} is missing"))?.header.index)
    }

    pub fn links(&self) -> Result<Vec<Link>> {
        let links = self.0.link().get().execute().map_ok(Link::from).try_collect();
        Ok(self.finish(links, Errno::ENODEV).context("cannot list the links")?.unwrap_or_default())
    }

    /// The address is fixed because a bridge would otherwise change it as ports come and go.
    pub fn add_bridge(&self, name: &str, mac: [u8; 6]) -> Result<()> {
        let request = self.0.link().add(LinkBridge::new(name).address(mac.into()).build());
        self.change(format_args!("create the bridge {name}"), request.execute())
    }

    /// A pair of links, both down: `name` here, and `eth0` with `far_mac` in `far`.
    pub fn add_veth(&self, name: &str, far: &Netns, far_mac: [u8; 6], mtu: u32) -> Result<()> {
        let peer = LinkUnspec::new_with_name(super::names::FAR_END)
            .setns_by_fd(far.fd())
            .address(far_mac.into())
            .mtu(mtu);
        // udev replaces an address that the kernel chose, after the far end may have learnt it.
        let pair = LinkVeth::new(name, super::names::FAR_END)
            .address(near_mac(far_mac).into())
            .mtu(mtu)
            .set_info_data(InfoData::Veth(InfoVeth::Peer(peer.build())));
        self.change(format_args!("create the veth {name}"), self.0.link().add(pair.build()).execute())
    }

    /// An isolated port reaches the bridge itself and no other port. It gets the frames for `mac`
    /// and no other's, since the bridge neither learns from it nor floods to it.
    pub fn plug_isolated(&self, name: &str, bridge: &str, mac: [u8; 6]) -> Result<()> {
        let (index, links) = (self.index(name)?, self.0.link());
        let plugged = LinkUnspec::new_with_index(index).controller(self.index(bridge)?).build();
        self.change(format_args!("add {name} to the bridge"), links.set(plugged).execute())?;
        let port = LinkBridgePort::new(index).isolated(true).learning(false).flood(false);
        self.change(format_args!("isolate {name}"), links.set_port(port.build()).execute())?;
        // To a bridge, "no ARP" means static, and "permanent" an address of its own.
        let entry = self.0.neighbours().add_bridge(index, &mac).state(NeighbourState::Noarp);
        self.change(
            format_args!("bind {name} to its MAC"),
            entry.flags(NeighbourFlags::Controller).replace().execute(),
        )
    }

    /// No ARP reply or neighbour advertisement changes such an entry.
    pub fn pin_neighbour(&self, link: &str, address: IpAddr, mac: [u8; 6]) -> Result<()> {
        let entry = self.0.neighbours().add(self.index(link)?, address).link_layer_address(&mac);
        self.change(format_args!("bind {address} to its MAC"), entry.replace().execute())
    }

    pub fn unpin_neighbour(&self, link: &str, address: IpAddr) -> Result<()> {
        let mut entry = self.0.neighbours().add(self.index(link)?, address);
        let deleted =
            self.finish(self.0.neighbours().del(entry.message_mut().clone()).execute(), Errno::ENOENT);
        deleted.map(drop).with_context(|| format!("cannot unbind {address}"))
    }

    pub fn pinned_neighbours(&self, link: &str) -> Result<Vec<IpAddr>> {
        let (index, listing) = (self.index(link)?, self.0.neighbours().get().execute().try_collect());
        let all: Vec<NeighbourMessage> =
            self.finish(listing, Errno::ENODEV).context("cannot list the neighbours")?.unwrap_or_default();
        let pinned = all
            .into_iter()
            .filter(|one| (one.header.ifindex, one.header.state) == (index, NeighbourState::Permanent));
        let address = |attribute| match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(address)) => Some(address.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(address)) => Some(address.into()),
            _ => None,
        };
        Ok(pinned.flat_map(|one| one.attributes).filter_map(address).collect())
    }

    pub fn set_up(&self, name: &str) -> Result<()> {
        self.change(
            format_args!("bring {name} up"),
            self.0.link().set(LinkUnspec::new_with_name(name).up().build()).execute(),
        )
    }

    /// Gives a link its address and brings it up.
    pub fn configure(&self, name: &str, address: IpNet) -> Result<()> {
        let request = self.0.address().add(self.index(name)?, address.addr(), address.prefix_len());
        self.change(format_args!("give {name} the address {address}"), request.execute())?;
        self.set_up(name)
    }

    pub fn remove_address(&self, name: &str, address: IpNet) -> Result<()> {
        let mut entry = self.0.address().add(self.index(name)?, address.addr(), address.prefix_len());
        let deleted =
            self.finish(self.0.address().del(entry.message_mut().clone()).execute(), Errno::EADDRNOTAVAIL);
        deleted.map(drop).with_context(|| format!("cannot take {address} off {name}"))
    }

    /// Says that `address` is on `link`.
    pub fn add_link_route(&self, link: &str, address: IpAddr) -> Result<()> {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(address, IpNet::from(address).prefix_len())?;
        let route = route.output_interface(self.index(link)?).scope(RouteScope::Link).build();
        self.change(format_args!("add a route to {address}"), self.0.route().add(route).execute())
    }

    pub fn add_default_route(&self, via: IpAddr) -> Result<()> {
        let route = match via {
            IpAddr::V4(via) => RouteMessageBuilder::<Ipv4Addr>::new().gateway(via).build(),
            IpAddr::V6(via) => RouteMessageBuilder::<Ipv6Addr>::new().gateway(via).build(),
        };
        self.change(format_args!("add a default route via {via}"), self.0.route().add(route).execute())
    }

    /// Of the packets that arrive on `link`, only those with `mark` are routed onward.
    pub fn route_only_marked(&self, link: &str, mark: u32, ipv6: bool) -> Result<()> {
        let rule = |priority| {
            let mut rule = self.0.rule().add().input_interface(link).priority(priority);
            rule.message_mut().header.family = if ipv6 { AddressFamily::Inet6 } else { AddressFamily::Inet };
            rule
        };
        self.change(format_args!("add a routing rule"), rule(200).action(RuleAction::Prohibit).execute())?;
        self.change(
            format_args!("add a routing rule"),
            rule(100).fw_mark(mark).action(RuleAction::ToTable).execute(),
        )
    }

    /// Deleting either end of a veth deletes both.
    pub fn delete(&self, name: &str) -> Result<()> {
        let Some(link) = self.link(name)? else { return Ok(()) };
        let deleted = self.finish(self.0.link().del(link.header.index).execute(), Errno::ENODEV);
        deleted.map(drop).with_context(|| format!("cannot delete the link {name}"))
    }
}
