//! Where the proxy may connect. Pure: what a name resolves to, and the host's own addresses, are passed in.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use berth_specs::HostPattern;
use berth_specs::Network;

/// The ranges that are not the public internet, after IANA's special-purpose registries.
const SPECIAL_V4: [([u8; 4], u32); 15] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    // Azure's host agent, which has a public address.
    ([168, 63, 129, 16], 32),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 88, 99, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    ([224, 0, 0, 0], 3),
];

/// What a client has asked to reach.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// In lower case, with no brackets and no final dot.
    pub host: String,
    pub port: u16,
}

impl Target {
    /// Reads `HOST:PORT`. Whatever else an authority can hold, such as a user, is refused.
    pub fn parse(authority: &str, default_port: Option<u16>) -> Option<Self> {
        let (host, port) = match authority
            .rsplit_once(':')
            .filter(|(_, port)| !port.ends_with(']'))
        {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (authority, default_port?),
        };
        let host = match host.strip_prefix('[') {
            Some(inner) => inner
                .strip_suffix(']')?
                .parse::<Ipv6Addr>()
                .ok()?
                .to_string(),
            None => {
                let name = host.strip_suffix('.').unwrap_or(host);
                let is_label = |label: &str| {
                    !label.is_empty()
                        && label
                            .bytes()
                            .all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
                };
                (name.len() <= 253 && name.split('.').all(is_label))
                    .then(|| name.to_ascii_lowercase())?
            }
        };
        (port > 0).then_some(Self { host, port })
    }

    /// From a host with no brackets.
    pub fn new(host: &str, port: u16) -> Option<Self> {
        if host.contains(':') {
            Self::parse(&format!("[{host}]"), Some(port))
        } else {
            Self::parse(host, Some(port))
        }
    }

    pub fn literal(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    pub fn is_named_in(&self, network: &Network) -> bool {
        network
            .allow
            .iter()
            .flatten()
            .any(|pattern| self.is_covered_by(pattern))
    }

    pub fn is_covered_by(&self, pattern: &HostPattern) -> bool {
        pattern.covers(&self.host, self.port)
    }

    /// Whether it is written as the very address and port of an entry in `allowPrivate`.
    pub fn is_private_in(&self, network: &Network) -> bool {
        self.literal()
            .is_some_and(|ip| is_private(SocketAddr::new(ip.to_canonical(), self.port), network))
    }

    /// Whether the name may even be looked up. A lookup alone can carry data out.
    pub fn is_allowed(&self, network: &Network) -> bool {
        network.allow.is_none() || self.is_named_in(network)
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.literal() {
            Some(ip) => SocketAddr::new(ip, self.port).fmt(f),
            None => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// An address that has passed the guard. Only [`check`] makes one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Permitted {
    address: SocketAddr,
    is_private: bool,
}

impl Permitted {
    pub fn address(self) -> SocketAddr {
        self.address
    }

    pub fn is_private(self) -> bool {
        self.is_private
    }
}

/// The IPv4 address that an IPv6 one stands for: mapped, behind NAT64, or behind 6to4.
fn underlying(ip: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = ip else { return ip };
    match v6.segments() {
        [0x64, 0xff9b, 0, 0, 0, 0, ..] => Ipv4Addr::from_bits(v6.to_bits() as u32).into(),
        [0x2002, ..] => Ipv4Addr::from_bits((v6.to_bits() >> 80) as u32).into(),
        _ => ip.to_canonical(),
    }
}

fn is_private(address: SocketAddr, network: &Network) -> bool {
    network
        .allow_private
        .iter()
        .any(|it| SocketAddr::new(it.0.ip().to_canonical(), it.0.port()) == address)
}

pub fn is_public(ip: IpAddr) -> bool {
    match underlying(ip) {
        IpAddr::V4(ip) => !SPECIAL_V4
            .iter()
            .any(|(start, bits)| (ip.to_bits() ^ u32::from_be_bytes(*start)) >> (32 - bits) == 0),
        IpAddr::V6(ip) => match ip.segments() {
            [0x2001, ..0x200 | 0xdb8, ..] | [0x3fff, ..0x1000, ..] => false,
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}

/// Those of a target's addresses that may be connected to, or why none may.
pub fn check(
    target: &Target,
    resolved: &[IpAddr],
    network: &Network,
    own: &[IpAddr],
) -> Result<Vec<Permitted>, &'static str> {
    let permit = |ip: &IpAddr| {
        let address = SocketAddr::new(ip.to_canonical(), target.port);
        let is_private = is_private(address, network);
        let is_open = target.is_allowed(network)
            && is_public(*ip)
            && !own.iter().any(|own| underlying(*own) == underlying(*ip));
        (is_private || is_open).then_some(Permitted {
            address,
            is_private,
        })
    };
    match resolved.iter().filter_map(permit).collect::<Vec<_>>() {
        permitted if !permitted.is_empty() => Ok(permitted),
        _ if !target.is_allowed(network) => Err("it is not in network.allow"),
        _ => Err(
            "it is a loopback, private, link-local or metadata address, or this host's own, and not in network.allowPrivate",
        ),
    }
}

#[cfg(test)]
mod tests {
    use berth_specs::NetworkMode;

    use super::*;

    fn network(allow: Option<&[&str]>, private: &[&str]) -> Network {
        let allow = allow.map(|all| all.iter().map(|it| it.parse().unwrap()).collect());
        Network {
            mode: NetworkMode::Proxy,
            allow,
            rules: Vec::new(),
            allow_private: private.iter().map(|it| it.parse().unwrap()).collect(),
        }
    }

    fn permitted(target: &str, resolved: &[&str], network: &Network) -> Vec<String> {
        let resolved: Vec<IpAddr> = resolved.iter().map(|ip| ip.parse().unwrap()).collect();
        let own = ["11.0.0.1".parse().unwrap(), "2600::1".parse().unwrap()];
        let checked = check(
            &Target::parse(target, None).unwrap(),
            &resolved,
            network,
            &own,
        );
        checked
            .unwrap_or_default()
            .iter()
            .map(|it| it.address().to_string())
            .collect()
    }

    #[test]
    fn only_the_public_internet_is_open() {
        let closed = "0.0.0.0 0.1.2.3 10.0.0.1 100.100.100.200 127.0.0.1 127.255.0.1 168.63.129.16 169.254.169.254 172.16.0.1 \
            172.31.255.255 192.0.0.192 192.168.1.1 198.19.0.1 224.0.0.1 255.255.255.255 :: ::1 ::ffff:127.0.0.1 ::127.0.0.1 \
            ::ffff:169.254.169.254 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1 fd00:ec2::254 fe80::1 fec0::1 \
            ff02::1 11.0.0.1 ::ffff:11.0.0.1 64:ff9b::11.0.0.1 2600::1";
        let open = "11.0.0.2 100.128.0.1 172.15.255.255 172.32.0.1 223.255.255.255 ::ffff:11.0.0.2 64:ff9b::11.0.0.2 2600::2 2001:200::1";
        for (addresses, expected) in [(closed, 0), (open, 1)] {
            for ip in addresses.split_whitespace() {
                assert_eq!(
                    permitted("example.com:443", &[ip], &network(None, &[])).len(),
                    expected,
                    "{ip}"
                );
            }
        }
    }

    #[test]
    fn a_name_with_mixed_addresses_gets_only_the_open_ones() {
        assert_eq!(
            permitted(
                "example.com:80",
                &["127.0.0.1", "::ffff:11.0.0.2"],
                &network(None, &[])
            ),
            ["11.0.0.2:80"]
        );
    }

    #[test]
    fn allow_matches_whole_labels_and_opens_no_private_address() {
        let network = network(Some(&["*.Example.com", "example.org", "*.2"]), &[]);
        let is_open = |target, ip| !permitted(target, &[ip], &network).is_empty();
        assert!(
            ["a.example.com:1", "A.b.EXAMPLE.com.:1", "example.org:1"]
                .iter()
                .all(|target| is_open(target, "11.0.0.2"))
        );
        assert!(
            ![
                "example.com:1",
                "notexample.com:1",
                "a.example.org:1",
                "example.org.net:1",
                "11.0.0.2:1"
            ]
            .iter()
            .any(|target| is_open(target, "11.0.0.2"))
        );
        assert!(!is_open("example.org:1", "10.0.0.1"));
    }

    #[test]
    fn allow_private_is_exact_and_needs_no_allow() {
        let network = network(Some(&[]), &["10.0.0.5:5432"]);
        assert_eq!(
            permitted("[::ffff:10.0.0.5]:5432", &["::ffff:10.0.0.5"], &network),
            ["10.0.0.5:5432"]
        );
        for (target, ip) in [
            ("10.0.0.5:22", "10.0.0.5"),
            ("10.0.0.6:5432", "10.0.0.6"),
            ("example.com:443", "11.0.0.2"),
        ] {
            assert_eq!(permitted(target, &[ip], &network), [""; 0]);
        }
    }

    #[test]
    fn odd_targets_are_refused() {
        for target in [
            "",
            ":80",
            "a",
            "a:0",
            "a:65536",
            "user@a:80",
            "a b:80",
            "a..b:80",
            "::1:80",
            "[::1",
            "[fe80::1%eth0]:80",
            "a\r\nb:80",
        ] {
            assert_eq!(Target::parse(target, None), None, "{target}");
        }
        assert_eq!(
            Target::parse("[0::1]", Some(80)).unwrap().to_string(),
            "[::1]:80"
        );
    }
}
