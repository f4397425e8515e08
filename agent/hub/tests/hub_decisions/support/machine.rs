//! A node as the hub sees it: its CSRs, and its connection.

use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use k8s_openapi::ByteString;
use mesh::frame::{ALLOCATION_URI, ALPN, Frame, KEY_URI, Message, SERVER_NAME, SIGNER, VERSION};
use mesh::map::{Candidates, Key};
use overlay::wire::Inbox;
use rcgen::{CertificateParams, DnType, KeyPair, SanType};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::{CSRS, FakeApi, Replica, eventually};

#[derive(Clone)]
pub struct Machine {
    pub name: String,
    pub wireguard_key: Key,
    pub tls_key: Rc<KeyPair>,
    /// Its zone, capacity and pool.
    pub allocation: Value,
}

/// A machine with its certificate.
#[derive(Debug)]
pub struct Enrolled {
    pub certificate: CertificateDer<'static>,
    pub ca: CertificateDer<'static>,
}

impl Machine {
    /// With new keys.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            wireguard_key: Key(overlay::random()),
            tls_key: KeyPair::generate().unwrap().into(),
            allocation: json!({}),
        }
    }

    pub fn asking_for(self, allocation: Value) -> Self {
        Self { allocation, ..self }
    }

    pub fn request_with(&self, subject: &str, key: &str) -> String {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, subject);
        let allocation = hex::encode(self.allocation.to_string());
        for uri in [format!("{KEY_URI}{key}"), format!("{ALLOCATION_URI}{allocation}")] {
            params.subject_alt_names.push(SanType::URI(uri.try_into().unwrap()));
        }
        params.serialize_request(&*self.tls_key).unwrap().pem().unwrap()
    }

    /// Files its CSR after `edit` has changed that, and gives the CSR's name.
    pub fn file_edited(&self, api: &FakeApi, edit: impl FnOnce(&mut Value)) -> String {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("csr-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let request = self.request_with(&self.name, &self.wireguard_key.to_string());
        let mut csr = json!({
            "metadata": {"name": name},
            "spec": {
                "signerName": SIGNER,
                "request": ByteString(request.into()),
                "username": format!("system:node:{}", self.name),
                "groups": ["system:nodes"],
            },
        });
        edit(&mut csr);
        api.create(CSRS, csr);
        name
    }

    pub fn file(&self, api: &FakeApi) -> String {
        self.file_edited(api, |_| {})
    }

    pub async fn enrol(&self, api: &FakeApi) -> Enrolled {
        answer_to(api, &self.file(api)).await.unwrap()
    }

    pub async fn denial(&self, api: &FakeApi) -> String {
        answer_to(api, &self.file(api)).await.unwrap_err()
    }

    pub fn address(&self, api: &FakeApi) -> Ipv4Addr {
        api.peers()[&self.name].address.unwrap()
    }

    pub fn pod_cidr(&self, api: &FakeApi) -> ipnet::Ipv4Net {
        api.peers()[&self.name].pod_cidr.unwrap()
    }

    /// Says hello, and gives the hub's answer.
    pub async fn connect(&self, hub: &Replica, enrolled: &Enrolled) -> (Connection, Message) {
        let mut connection = Connection::open(hub, &enrolled.ca, Some((self, enrolled))).await;
        connection.send(Message::Hello { version: VERSION }).await;
        let answer = connection.message().await.unwrap();
        (connection, answer)
    }

    /// Connects, attaches, and reads the map.
    pub async fn attach(&self, hub: &Replica, enrolled: &Enrolled) -> Connection {
        let (mut connection, answer) = self.connect(hub, enrolled).await;
        assert!(matches!(answer, Message::Welcome(_)), "{answer:?}");
        connection.send(Message::Endpoints(Candidates::default())).await;
        while connection.message().await.unwrap() != Message::Synced {}
        connection
    }

    pub async fn join(&self, api: &FakeApi, hub: &Replica) -> Connection {
        self.attach(hub, &self.enrol(api).await).await
    }
}

/// The certificate, or the message of the denial.
pub async fn answer_to(api: &FakeApi, csr: &str) -> Result<Enrolled, String> {
    let status = || api.get(CSRS, csr).unwrap()["status"].take();
    let is_answered = |status: Value| {
        status["certificate"].is_string() || status["conditions"][0]["type"] == "Denied"
    };
    eventually("the answer to a CSR", || is_answered(status())).await;
    let status = status();
    let Some(ByteString(pem)) = Option::deserialize(&status["certificate"]).unwrap() else {
        return Err(status["conditions"][0]["message"].as_str().unwrap().to_owned());
    };
    assert_eq!(status["conditions"][0]["type"], "Approved");
    let chain = pki::der_chain(str::from_utf8(&pem).unwrap());
    let [certificate, ca] = chain.try_into().unwrap();
    Ok(Enrolled { certificate, ca })
}

pub async fn enrol_at_once(api: &FakeApi, machines: &[Machine]) -> Vec<Result<Enrolled, String>> {
    let csrs: Vec<_> = machines.iter().map(|machine| machine.file(api)).collect();
    let mut answers = Vec::new();
    for csr in csrs {
        answers.push(answer_to(api, &csr).await);
    }
    answers
}

pub type RawStream = TlsStream<DuplexStream>;

pub struct Connection {
    stream: RawStream,
    inbox: Inbox,
}

/// A frame that has arrived.
#[derive(Debug, PartialEq)]
pub enum Received {
    Message(Box<Message>),
    Packet(Ipv4Addr, Vec<u8>),
    Pong,
}

impl Connection {
    pub async fn open(
        hub: &Replica,
        ca: &CertificateDer<'static>,
        identity: Option<(&Machine, &Enrolled)>,
    ) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(ca.clone()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.unwrap().with_root_certificates(roots);
        let mut config = match identity {
            Some((machine, enrolled)) => {
                let key = PrivateKeyDer::Pkcs8(machine.tls_key.serialize_der().into());
                builder.with_client_auth_cert(vec![enrolled.certificate.clone()], key).unwrap()
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![ALPN.to_vec()];
        let connector = TlsConnector::from(Arc::new(config));
        let stream = connector.connect(SERVER_NAME.try_into().unwrap(), hub.dial()).await.unwrap();
        Self { stream, inbox: Inbox::default() }
    }

    /// A hub that has hung up shows at the next read.
    pub async fn send_bytes(&mut self, bytes: &[u8]) {
        if self.stream.write_all(bytes).await.is_ok() {
            let _ = self.stream.flush().await;
        }
    }

    pub fn into_stream(self) -> RawStream {
        self.stream
    }

    pub async fn hang_up(&mut self) {
        let _ = self.stream.shutdown().await;
    }

    pub async fn send<'a>(&mut self, frame: impl Into<Frame<'a>>) {
        let mut bytes = Vec::new();
        frame.into().encode(&mut bytes);
        self.send_bytes(&bytes).await;
    }

    async fn receive(&mut self) -> io::Result<Received> {
        loop {
            match self.inbox.frame()? {
                Some(Frame::Message(message)) => return Ok(Received::Message(message)),
                Some(Frame::Packet { peer, payload }) => {
                    return Ok(Received::Packet(peer, payload.into()));
                }
                Some(Frame::Pong) => return Ok(Received::Pong),
                Some(frame) => panic!("a hub has sent {frame:?}"),
                None => {}
            }
            self.inbox.fill(&mut self.stream).await?;
        }
    }

    pub async fn message(&mut self) -> io::Result<Message> {
        match self.receive().await? {
            Received::Message(message) => Ok(*message),
            other => panic!("{other:?} is no message"),
        }
    }

    /// The next packet with its source, and the messages that came before it.
    pub async fn packet(&mut self) -> (Ipv4Addr, Vec<u8>, Vec<Message>) {
        let mut messages = Vec::new();
        loop {
            match self.receive().await.unwrap() {
                Received::Packet(source, payload) => return (source, payload, messages),
                Received::Message(message) => messages.push(*message),
                Received::Pong => {}
            }
        }
    }

    /// The messages that come before the pong. It fails if the hub has hung up.
    pub async fn ping(&mut self) -> io::Result<Vec<Message>> {
        self.send(Frame::Ping).await;
        let mut messages = Vec::new();
        loop {
            match self.receive().await? {
                Received::Pong => return Ok(messages),
                Received::Message(message) => messages.push(*message),
                Received::Packet(..) => {}
            }
        }
    }

    /// Keeps the connection alive for this many seconds, and gives the messages that came.
    pub async fn listen_for(&mut self, seconds: u64) -> Vec<Message> {
        let mut messages = Vec::new();
        for _ in 0..seconds {
            super::advance(1).await;
            messages.extend(self.ping().await.unwrap());
        }
        messages
    }

    /// Reads until the hub hangs up, and gives its last message.
    pub async fn last_message(mut self) -> Option<Message> {
        let mut last = None;
        while let Ok(message) = self.message().await {
            last = Some(message);
        }
        last
    }
}
