//! A node's copy of one hub's map. It starts from the peers that the node knows, and asks for what
//! differs whenever the hub's digest is not its own.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use crate::frame::{MAX_HAD, Message};
use crate::path::Time;
use crate::roster::{Digest, Listing, Peer, Presence, Roster};

/// The pause after a comparison doubles until the digests agree, which they never do if the hub's
/// entries have a field that this release does not know.
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(300);

/// The default is for a hub that sends its whole map.
#[derive(Default)]
pub struct Follower {
    roster: Roster,
    is_synced: bool,
    /// By the hub's last digest.
    differs: bool,
    is_comparing: bool,
    last_comparison: Time,
    pause: Duration,
    requests: Vec<Message>,
}

/// What a message has done to the copy.
#[derive(Debug, PartialEq, Eq)]
pub enum Changed {
    Peers(Vec<Ipv4Addr>),
    All,
}

impl Follower {
    pub fn resuming(known: impl IntoIterator<Item = Arc<Peer>>) -> Self {
        let mut follower = Self::default();
        for peer in known {
            follower.roster.insert(Listing { peer, presence: Presence::Unseen });
        }
        follower
    }

    /// `None` until its members are known to be the hub's.
    pub fn roster(&self) -> Option<&Roster> {
        self.is_synced.then_some(&self.roster)
    }

    /// `known` gives a peer as the node last had it, from any hub.
    pub fn receive(
        &mut self,
        message: Message,
        known: impl Fn(Ipv4Addr) -> Option<Arc<Peer>>,
    ) -> Changed {
        match message {
            Message::Peer(entry) => {
                let address = entry.member.address;
                let mut listing = Listing::from(entry);
                if let Some(same) = known(address).filter(|peer| *peer == listing.peer) {
                    listing.peer = same;
                }
                self.roster.insert(listing);
                Changed::Peers(vec![address])
            }
            Message::Gone { address } => {
                self.roster.remove(address);
                Changed::Peers(vec![address])
            }
            Message::Presence { peers, digest } => {
                for (&address, &online) in &peers.0 {
                    self.set_presence(address, online, &known);
                }
                let was_synced = self.is_synced;
                if let Some(digest) = digest {
                    self.check(digest);
                }
                if self.is_synced == was_synced {
                    Changed::Peers(peers.0.into_keys().collect())
                } else {
                    Changed::All
                }
            }
            Message::Buckets { digests } => {
                self.list_differing(&digests);
                Changed::Peers(Vec::new())
            }
            Message::Synced => {
                self.is_synced = true;
                self.is_comparing = false;
                self.differs = false;
                Changed::All
            }
            _ => Changed::Peers(Vec::new()),
        }
    }

    /// What to send to the hub. The caller asks after each message, and every second or so.
    pub fn take_requests(&mut self, now: Time) -> Vec<Message> {
        if self.differs && !self.is_comparing && now >= self.last_comparison + self.pause {
            self.is_comparing = true;
            self.last_comparison = now;
            self.pause = (self.pause * 2).clamp(MIN_PAUSE, MAX_PAUSE);
            self.requests.push(Message::Compare);
        }
        std::mem::take(&mut self.requests)
    }

    fn set_presence(
        &mut self,
        address: Ipv4Addr,
        online: bool,
        known: impl Fn(Ipv4Addr) -> Option<Arc<Peer>>,
    ) {
        let Some(listed) = self.roster.get(address) else { return };
        let is_unseen = listed.presence == Presence::Unseen;
        let latest = known(address).filter(|peer| is_unseen && peer.member == listed.peer.member);
        let peer = latest.unwrap_or_else(|| listed.peer.clone());
        self.roster.insert(Listing { peer, presence: Presence::seen(online) });
    }

    fn check(&mut self, theirs: Digest) {
        self.differs = theirs != self.roster.digest();
        if !self.differs {
            self.is_synced = true;
            self.pause = self.pause.min(MIN_PAUSE);
        }
    }

    fn list_differing(&mut self, theirs: &[Digest]) {
        for (bucket, ours) in self.roster.bucket_digests().into_iter().enumerate() {
            if theirs.get(bucket) == Some(&ours) {
                continue;
            }
            let listed = self.roster.bucket(bucket);
            let mut peers = Vec::from_iter(listed.map(|(at, listed)| (at, listed.digest())));
            // The hub sends again what is not named, but cannot say that it is gone.
            for (address, _) in peers.split_off(peers.len().min(MAX_HAD)) {
                self.roster.remove(address);
            }
            self.requests.push(Message::Have { bucket, peers: peers.into_iter().collect() });
        }
        self.requests.push(Message::Synced);
    }
}
