//! Chooses the one address on which a keeper listens: the one that the job itself uses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::{env, io};

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;

use crate::job;

/// Whether an interface is among those named in the syntax of `NCCL_SOCKET_IFNAME`: a list of
/// prefixes, after `^` for all others and `=` for whole names.
fn is_named(pattern: &str, interface: &str) -> bool {
    let (excluded, pattern) = pattern.strip_prefix('^').map_or((false, pattern), |it| (true, it));
    let (whole, pattern) = pattern.strip_prefix('=').map_or((false, pattern), |it| (true, it));
    let mut names = pattern.split(',').map(str::trim).filter(|name| !name.is_empty());
    names.any(|name| if whole { interface == name } else { interface.starts_with(name) })
        != excluded
}

/// The addresses of the interfaces that are up: IPv4 first, and loopback last.
fn interfaces() -> io::Result<Vec<(String, IpAddr)>> {
    let up = getifaddrs()?.filter(|it| it.flags.contains(InterfaceFlags::IFF_UP));
    let addresses = up.filter_map(|interface| {
        let address = interface.address?;
        let v6 =
            address.as_sockaddr_in6().map(|it| it.ip()).filter(|it| !it.is_unicast_link_local());
        let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
        Some((interface.interface_name, v4.or(v6.map(IpAddr::from))?))
    });
    let mut addresses: Vec<_> = addresses.collect();
    addresses
        .sort_by_key(|(name, ip)| (ip.is_loopback(), name.starts_with("docker"), ip.is_ipv6()));
    Ok(addresses)
}

/// The address from which this host reaches `host`. Connecting a UDP socket sends nothing.
fn facing(host: &str) -> Option<IpAddr> {
    let mut targets: Vec<_> = (host.trim_matches(['[', ']']), 1).to_socket_addrs().ok()?.collect();
    targets.sort_by_key(SocketAddr::is_ipv6);
    targets.into_iter().find_map(|target| {
        let any: IpAddr = if target.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(target).ok()?;
        Some(socket.local_addr().ok()?.ip())
    })
}

pub fn choose(store_host: Option<&str>, world_size: u32) -> io::Result<SocketAddr> {
    let interfaces = interfaces()?;
    let facing = facing(store_host.unwrap_or(&job::host()));
    let patterns = [("NCCL_SOCKET_IFNAME", ""), ("GLOO_SOCKET_IFNAME", "=")];
    let named = patterns.into_iter().find_map(|(variable, prefix)| {
        let pattern = prefix.to_owned() + &env::var(variable).ok().filter(|it| !it.is_empty())?;
        let matches = interfaces.iter().filter(|(name, _)| is_named(&pattern, name));
        matches.map(|(_, ip)| *ip).min_by_key(|ip| Some(*ip) != facing)
    });
    // Many hosts resolve their own name to loopback, which is of no use to the other hosts.
    let one_host = job::number("LOCAL_WORLD_SIZE") == Some(world_size)
        || store_host.is_some_and(|host| host == "localhost" || host.parse::<IpAddr>().is_ok());
    let facing = facing.filter(|ip| one_host || !ip.is_loopback());
    let ip = named.or(facing).or(interfaces.first().map(|(_, ip)| *ip));
    ip.map(|ip| SocketAddr::new(ip, 0))
        .ok_or_else(|| io::Error::other("no network interface is up"))
}

#[cfg(test)]
mod tests {
    use super::is_named;

    #[test]
    fn reads_nccls_syntax() {
        let chosen = |pattern| ["eth0", "eth10", "ib0", "lo"].map(|name| is_named(pattern, name));
        assert_eq!(chosen("eth"), [true, true, false, false]);
        assert_eq!(chosen("=eth1,ib0"), [false, false, true, false]);
        assert_eq!(chosen("^lo,eth1"), [true, false, true, false]);
        assert_eq!(chosen("^=eth1"), [true, true, true, true]);
    }
}
