//! TCP links between keepers.
//!
//! Each keeper listens, and its worker puts a card with the address and a secret in the job's
//! store. Then the worker looks for the cards of the neighbours, and the keeper dials those that
//! it finds. Of two neighbours at least the later finds the other, so nobody waits for anybody.
//! A card from an earlier attempt does no harm: it leads nowhere, and its successor dials in.

mod connection;
mod interface;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use blake2::{Blake2s256, Digest};
use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use rankwatch_core::Time;
use rankwatch_core::links::Peer;
use rankwatch_core::mesh_message::Message;
use rankwatch_core::node::Event;
use rankwatch_core::ranks::Rank;
use serde::{Deserialize, Serialize};

use connection::{Arrival, Connection, Secret};

pub const LISTENER: Token = Token(100);
const HANDSHAKE: Duration = Duration::from_secs(10);
/// More strangers than this push out the one that has waited longest.
const MOST_STRANGERS: usize = 128;
const LINGER: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
struct Card {
    rank: Rank,
    address: SocketAddr,
    key: [u8; 32],
}

pub struct Mesh {
    me: Peer,
    world_size: u32,
    token: Vec<u8>,
    key: [u8; 32],
    listener: TcpListener,
    registry: Registry,
    connections: BTreeMap<Token, Connection>,
    /// Two neighbours may dial each other. Each then writes to the first link that it got.
    links: BTreeMap<Rank, Vec<Token>>,
    last_token: usize,
}

fn listen(host: SocketAddr, ports: Option<RangeInclusive<u16>>) -> io::Result<TcpListener> {
    let mut error = io::Error::other("the port range is empty");
    for port in ports.unwrap_or(0..=0) {
        let mut address = host;
        address.set_port(port);
        match TcpListener::bind(address) {
            Ok(listener) => return Ok(listener),
            Err(cause) => error = io::Error::other(format!("cannot listen on {address}: {cause}")),
        }
    }
    Err(error)
}

impl Mesh {
    pub fn open(
        registry: &Registry,
        me: Peer,
        world_size: u32,
        store_host: Option<&str>,
        ports: Option<RangeInclusive<u16>>,
        token: Vec<u8>,
    ) -> io::Result<Self> {
        let mut listener = listen(interface::choose(store_host, world_size)?, ports)?;
        registry.register(&mut listener, LISTENER, Interest::READABLE)?;
        let mut key = [0; 32];
        getrandom::fill(&mut key).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self {
            me,
            world_size,
            token,
            key,
            listener,
            registry: registry.try_clone()?,
            connections: BTreeMap::new(),
            links: BTreeMap::new(),
            last_token: LISTENER.0,
        })
    }

    pub fn card(&self) -> Option<Vec<u8>> {
        let address = self.listener.local_addr().ok()?;
        postcard::to_stdvec(&Card { rank: self.me.rank, address, key: self.key }).ok()
    }

    /// What both ends must know: the listener's key, the token, and what kind of job this is.
    fn secret(&self, key: &[u8; 32]) -> Secret {
        let context = format!("rankwatch {} {}", env!("CARGO_PKG_VERSION"), self.world_size);
        let hash = Blake2s256::new().chain_update(key).chain_update(context).chain_update([0]);
        hash.chain_update(&self.token).finalize().into()
    }

    pub fn dial(&mut self, now: Time, card: &[u8]) {
        if let Ok(card) = postcard::from_bytes::<Card>(card)
            && !self.links.contains_key(&card.rank)
            && let Ok(socket) = TcpStream::connect(card.address)
        {
            self.add(now, socket, &card.key, true);
        }
    }

    fn add(&mut self, now: Time, mut socket: TcpStream, key: &[u8; 32], dialled: bool) {
        self.last_token += 1;
        let token = Token(self.last_token);
        let _ = socket.set_nodelay(true);
        if self
            .registry
            .register(&mut socket, token, Interest::READABLE | Interest::WRITABLE)
            .is_ok()
            && let Some(connection) = Connection::new(now, socket, &self.secret(key), dialled)
        {
            self.connections.insert(token, connection);
        }
    }

    fn accept(&mut self, now: Time) {
        while let Ok((socket, _)) = self.listener.accept() {
            let strangers =
                self.connections.iter().filter(|(_, it)| it.peer.is_none() && !it.dialled);
            let strangers: Vec<_> = strangers.map(|(token, _)| *token).collect();
            if strangers.len() >= MOST_STRANGERS {
                self.connections.remove(&strangers[0]);
            }
            self.add(now, socket, &self.key.clone(), false);
        }
    }

    pub fn serve(&mut self, now: Time, token: Token) -> Vec<Event> {
        if token == LISTENER {
            self.accept(now);
        }
        let Some(connection) = self.connections.get_mut(&token) else { return Vec::new() };
        let (arrivals, open) = connection.serve(&self.me);
        let mut events = Vec::new();
        for arrival in arrivals {
            match arrival {
                Arrival::Peer(peer) => {
                    let tokens = self.links.entry(peer.rank).or_default();
                    tokens.push(token);
                    events.extend((tokens.len() == 1).then_some(Event::Linked(peer)));
                }
                Arrival::Message(from, message) => events.push(Event::Heard(from, message)),
            }
        }
        if !open {
            events.extend(self.close(token));
        }
        events
    }

    fn close(&mut self, token: Token) -> Option<Event> {
        let rank = self.connections.remove(&token)?.peer?;
        let tokens = self.links.get_mut(&rank)?;
        tokens.retain(|other| *other != token);
        tokens.is_empty().then(|| self.links.remove(&rank))?;
        Some(Event::Unlinked(rank))
    }

    pub fn drop_strangers(&mut self, now: Time) {
        self.connections.retain(|_, it| it.peer.is_some() || now < it.opened_at + HANDSHAKE);
    }

    pub fn send(&mut self, to: Rank, message: &Message) {
        let token = self.links.get(&to).and_then(|tokens| tokens.first());
        if let Some(connection) = token.and_then(|token| self.connections.get_mut(token)) {
            connection.send(message);
        }
    }

    /// Gives the last messages time to arrive: closing with unread input resets the connection.
    pub fn leave(mut self) {
        let deadline = Instant::now() + LINGER;
        self.connections.retain(|_, connection| connection.peer.is_some());
        while !self.connections.is_empty() && Instant::now() < deadline {
            self.connections.retain(|_, connection| connection.wind_down());
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
