//! Chooses the one address on which a keeper listens: the one that the job itself uses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::{env, io};

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;

use crate::job;

/// NCCL allows a port after each name, and ignores it.
fn without_port(name: &str) -> Option<&str> {
    name.trim().split(':').next()
}

/// Whether an interface is among those named in the syntax of `NCCL_SOCKET_IFNAME`: a list of
/// prefixes, after `^` for all others and `=` for whole names.
fn is_named(pattern: &str, interface: &str) -> bool {
    let (excluded, pattern) =
        pattern.strip_prefix('^').map_or((false, pattern), |rest| (true, rest));
    let (whole, pattern) = pattern.strip_prefix('=').map_or((false, pattern), |rest| (true, rest));
    let mut names = pattern.split(',').filter_map(without_port).filter(|name| !name.is_empty());
    names.any(|name| if whole { interface == name } else { interface.starts_with(name) })
        != excluded
}

/// The addresses of the interfaces that are up: IPv4 first, and loopback last.
fn interfaces() -> io::Result<Vec<(String, IpAddr)>> {
    let up = getifaddrs()?.filter(|interface| interface.flags.contains(InterfaceFlags::IFF_UP));
    let addresses = up.filter_map(|interface| {
        let address = interface.address?;
        let v6 = address
            .as_sockaddr_in6()
            .map(|socket| socket.ip())
            .filter(|ip| !ip.is_unicast_link_local());
        let v4 = address.as_sockaddr_in().map(|socket| IpAddr::from(socket.ip()));
        Some((interface.interface_name, v4.or(v6.map(IpAddr::from))?))
    });
    let mut addresses: Vec<_> = addresses.collect();
    addresses
        .sort_by_key(|(name, ip)| (ip.is_loopback(), name.starts_with("docker"), ip.is_ipv6()));
    Ok(addresses)
}

/// The address from which this host reaches `host`. Connecting a UDP socket sends nothing.
fn facing(host: &str) -> Option<IpAddr> {
    let mut targets: Vec<_> = (host, 1).to_socket_addrs().ok()?.collect();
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

/// What the job's variables say.
#[derive(Default)]
struct Wishes {
    nccl: String,
    gloo: String,
    /// From `NCCL_SOCKET_FAMILY`.
    ipv6: Option<bool>,
}

fn pick(
    interfaces: &[(String, IpAddr)],
    wishes: &Wishes,
    facing: Option<IpAddr>,
) -> Option<IpAddr> {
    let ipv6 = wishes.ipv6.or(facing.map(|ip| ip.is_ipv6()));
    let mismatch =
        |ip: &IpAddr| (ipv6.is_some_and(|wanted| wanted != ip.is_ipv6()), Some(*ip) != facing);
    // Gloo takes whole names, so those come before any that they are a prefix of.
    let plain = wishes.gloo.starts_with(|first| first != '^' && first != '=');
    let whole = if plain { format!("={}", wishes.gloo) } else { String::new() };
    let mut patterns =
        [&wishes.nccl, &whole, &wishes.gloo].into_iter().filter(|pattern| !pattern.is_empty());
    let named = patterns.find_map(|pattern| {
        let matches = interfaces.iter().filter(|(name, _)| is_named(pattern, name));
        let useless = |ip: &IpAddr| ip.is_loopback() && Some(*ip) != facing;
        matches.map(|(_, ip)| *ip).min_by_key(|ip| (useless(ip), mismatch(ip)))
    });
    named.or(facing).or(interfaces.first().map(|(_, ip)| *ip))
}

pub fn choose(store_host: Option<&str>, world_size: u32) -> io::Result<SocketAddr> {
    let variable = |name| env::var(name).unwrap_or_default();
    let wishes = Wishes {
        nccl: variable("NCCL_SOCKET_IFNAME"),
        gloo: variable("GLOO_SOCKET_IFNAME"),
        ipv6: match variable("NCCL_SOCKET_FAMILY").as_str() {
            "AF_INET" => Some(false),
            "AF_INET6" => Some(true),
            _ => None,
        },
    };
    let store_host = store_host.map(|host| host.trim_matches(['[', ']']));
    // Many hosts resolve their own name to loopback, which is of no use to the other hosts.
    let one_host = job::number("LOCAL_WORLD_SIZE") == Some(world_size)
        || store_host.is_some_and(|host| host == "localhost" || host.parse::<IpAddr>().is_ok());
    let facing = facing(store_host.unwrap_or(&job::host()));
    let ip = pick(&interfaces()?, &wishes, facing.filter(|ip| one_host || !ip.is_loopback()));
    ip.map(|ip| SocketAddr::new(ip, 0))
        .ok_or_else(|| io::Error::other("no network interface is up"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_nccls_syntax() {
        let chosen = |pattern| ["eth0", "eth10", "ib0", "lo"].map(|name| is_named(pattern, name));
        assert_eq!(chosen("eth"), [true, true, false, false]);
        assert_eq!(chosen("=eth1,ib0"), [false, false, true, false]);
        assert_eq!(chosen("^lo,eth1"), [true, false, true, false]);
        assert_eq!(chosen("^=eth1"), [true, true, true, true]);
    }

    #[test]
    fn picks_the_address_that_the_job_uses() {
        let interfaces = [
            ("eth10", "10.0.10.1"),
            ("eth1", "10.0.1.1"),
            ("eth1", "fd00::1"),
            ("ib0", "fd01::1"),
            ("lo", "127.0.0.1"),
        ];
        let interfaces = interfaces.map(|(name, ip)| (name.to_owned(), ip.parse().unwrap()));
        for (nccl, gloo, ipv6, facing, expected) in [
            ("", "", None, "10.0.1.1", "10.0.1.1"),
            ("", "", None, "", "10.0.10.1"),
            ("ib", "eth1", None, "10.0.1.1", "fd01::1"),
            ("^eth", "", None, "10.0.1.1", "fd01::1"),
            ("^eth", "", None, "127.0.0.1", "127.0.0.1"),
            ("eth", "", None, "10.0.1.1", "10.0.1.1"),
            ("=eth1:5000", "", None, "fd01::1", "fd00::1"),
            ("eth", "", Some(true), "10.0.1.1", "fd00::1"),
            ("none", "eth1", None, "", "10.0.1.1"),
            ("", "^eth,lo", None, "10.0.1.1", "fd01::1"),
            ("lo", "", None, "10.0.1.1", "127.0.0.1"),
        ] {
            let wishes = Wishes { nccl: nccl.into(), gloo: gloo.into(), ipv6 };
            let picked = pick(&interfaces, &wishes, facing.parse().ok());
            assert_eq!(picked, expected.parse().ok(), "{nccl:?} {gloo:?} {facing}");
        }
    }
}
