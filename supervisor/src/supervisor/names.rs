//! Gives a network to programs that know of no proxy.
//!
//! The supervisor answers DNS itself, and gives each name a loopback address of its own. It listens there, and
//! passes each connection to the daemon's proxy with the name. No query leaves the container.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use parking_lot::Mutex;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, ResourceRecord, TYPE, rdata::RData};
use tokio::net::UdpSocket;
use tokio_util::task::AbortOnDropHandle;

use super::ports::{self, ToDaemon};
use crate::protocol::ADDRESS_SUFFIX;
use crate::protocol::{NAME_SERVER, Purpose, Routes};

/// How many names have an address at once. The one that was looked up longest ago loses its own.
const MOST_NAMES: usize = 512;
/// In seconds.
const TTL: u32 = 30;

/// Each stops listening when it is dropped.
type Listeners = HashMap<SocketAddr, AbortOnDropHandle<()>>;

pub struct Names {
    daemon: ToDaemon,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    ports: BTreeSet<u16>,
    /// The latest is last.
    names: VecDeque<Named>,
    loopback: Listeners,
}

struct Named {
    name: String,
    address: Ipv4Addr,
    listeners: Listeners,
}

impl Names {
    /// Binds before any run exists, so that none can take the port.
    pub fn serve(daemon: ToDaemon) -> io::Result<Arc<Self>> {
        let socket = std::net::UdpSocket::bind((NAME_SERVER, 53))?;
        socket.set_nonblocking(true)?;
        let names = Arc::new(Self {
            daemon,
            state: Mutex::default(),
        });
        tokio::spawn(names.clone().answer_queries(UdpSocket::from_std(socket)?));
        Ok(names)
    }

    pub fn set_routes(&self, routes: &Routes) {
        let mut state = self.state.lock();
        state.ports.clone_from(&routes.ports);
        state
            .loopback
            .retain(|address, _| routes.loopback.contains(address));
        for address in &routes.loopback {
            self.listen(&mut state.loopback, *address, &address.ip().to_string());
        }
    }

    async fn answer_queries(self: Arc<Self>, socket: UdpSocket) {
        let mut query = [0; 1500];
        loop {
            if let Ok((length, asker)) = socket.recv_from(&mut query).await
                && let Some(answer) = self.answer(&query[..length])
            {
                socket.send_to(&answer, asker).await.ok();
            }
        }
    }

    /// Every name has an IPv4 address, and no other record.
    fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let question = query.questions.first()?;
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        if question.qtype == QTYPE::TYPE(TYPE::A) {
            let address = self.address_of(question.qname.to_string().to_ascii_lowercase());
            let record = RData::A(address.into());
            reply.answers.push(ResourceRecord::new(
                question.qname.clone(),
                CLASS::IN,
                TTL,
                record,
            ));
        }
        reply.build_bytes_vec_compressed().ok()
    }

    fn address_of(&self, name: String) -> Ipv4Addr {
        if name == "localhost" || name.ends_with(".localhost") {
            return Ipv4Addr::LOCALHOST;
        }
        let mut state = self.state.lock();
        let known = state.names.iter().position(|it| it.name == name);
        let mut named = match known.and_then(|place| state.names.remove(place)) {
            Some(named) => named,
            None => Named {
                address: state.free_address(&name),
                name,
                listeners: Listeners::new(),
            },
        };
        let host = named
            .name
            .strip_suffix(ADDRESS_SUFFIX)
            .unwrap_or(&named.name);
        named
            .listeners
            .retain(|address, _| state.ports.contains(&address.port()));
        for port in &state.ports {
            self.listen(
                &mut named.listeners,
                SocketAddr::new(IpAddr::V4(named.address), *port),
                host,
            );
        }
        let address = named.address;
        state.names.push_back(named);
        if state.names.len() > MOST_NAMES {
            state.names.pop_front();
        }
        address
    }

    /// A port that a run's own server has taken stays that server's.
    fn listen(&self, listeners: &mut Listeners, address: SocketAddr, host: &str) {
        if !listeners.contains_key(&address)
            && let Ok(listener) = ports::bind(address)
        {
            let purpose = Purpose::Connect {
                host: host.to_owned(),
                port: address.port(),
            };
            let task = tokio::spawn(self.daemon.clone().serve(listener, purpose));
            listeners.insert(address, AbortOnDropHandle::new(task));
        }
    }
}

impl State {
    /// One in 127.128.0.0/9. It comes from the name, so a program that has kept an old one reaches no other host.
    fn free_address(&self, name: &str) -> Ipv4Addr {
        let mut hasher = DefaultHasher::new();
        loop {
            name.hash(&mut hasher);
            let [a, b, c, ..] = hasher.finish().to_le_bytes();
            let address = Ipv4Addr::new(127, 128 + a % 127, b, 1 + c % 254);
            if self.names.iter().all(|it| it.address != address) {
                return address;
            }
        }
    }
}
