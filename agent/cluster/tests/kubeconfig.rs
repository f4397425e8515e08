//! Kubeconfigs against a TLS server and proxies on loopback.
#![allow(clippy::unwrap_used)]

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use nodegraft_cluster::admin::Admin;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

/// Only the proxies know where it is.
const HIDDEN: &str = "api.invalid";

/// What a server was asked, one entry for each connection.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn add(&self, entry: String) {
        self.0.lock().unwrap().push(entry);
    }

    fn text(&self) -> String {
        self.0.lock().unwrap().join("\n")
    }
}

async fn listen<F>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> SocketAddr
where
    F: Future<Output = std::io::Result<()>> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream));
        }
    });
    address
}

async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> std::io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(stream.read_u8().await?.into());
    }
    Ok(head)
}

/// An API server with no Nodes, and a directory with `ca.pem`, `client.pem` and `client.key`.
struct Cluster {
    address: SocketAddr,
    tls: TlsAcceptor,
    requests: Log,
    directory: TempDir,
}

impl Cluster {
    async fn with_certificate_for(names: &[&str]) -> Self {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let names: Vec<String> = names.iter().map(|&name| name.into()).collect();
        let server = rcgen::generate_simple_self_signed(names).unwrap();
        let client = rcgen::generate_simple_self_signed(["client".to_owned()]).unwrap();
        let mut clients = rustls::RootCertStore::empty();
        clients.add(client.cert.der().clone()).unwrap();
        let clients = WebPkiClientVerifier::builder_with_provider(clients.into(), provider.clone())
            .allow_unauthenticated();
        let key = PrivateKeyDer::try_from(server.signing_key.serialize_der()).unwrap();
        let tls = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(clients.build().unwrap())
            .with_single_cert(vec![server.cert.der().clone()], key);
        let tls = TlsAcceptor::from(Arc::new(tls.unwrap()));

        let requests = Log::default();
        let acceptor = tls.clone();
        let log = requests.clone();
        let address = listen(move |tcp| answer(tcp, acceptor.clone(), log.clone())).await;
        let cluster = Self { address, tls, requests, directory: TempDir::new().unwrap() };
        cluster.write("ca.pem", server.cert.pem());
        cluster.write("client.pem", client.cert.pem());
        cluster.write("client.key", client.signing_key.serialize_pem());
        cluster
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.directory.path().join(name), content).unwrap();
    }

    fn write_kubeconfig(&self, cluster: &str, user: &str) {
        let text = format!(
            "current-context: a\ncontexts:\n- {{name: a, context: {{cluster: a, user: a}}}}\n\
             clusters:\n- {{name: a, cluster: {{certificate-authority: ca.pem, {cluster}}}}}\n\
             - {{name: old, cluster: {{certificate-authority: gone.pem}}}}\n\
             users:\n- {{name: a, user: {{{user}}}}}\n"
        );
        self.write("config", text);
    }

    async fn connect(&self) -> model::Result<Admin> {
        Admin::connect(
            self.directory.path().join("config").to_str(),
            None,
            &net::ProxyConfig::direct(),
        )
        .await
    }

    async fn list_nodes(&self, cluster: &str) -> model::Result<()> {
        self.write_kubeconfig(cluster, "token: secret");
        self.connect().await?.nodes("").await.map(drop)
    }

    /// A proxy that leads to this cluster whatever it is asked for, and its log.
    async fn proxy(&self, scheme: &'static str) -> (SocketAddr, Log) {
        let log = Log::default();
        let server = self.address;
        let tls = self.tls.clone();
        let shared = log.clone();
        let address = listen(move |tcp| {
            let tls = tls.clone();
            let log = shared.clone();
            async move {
                match scheme {
                    "socks5" => socks_proxy(tcp, server, log).await,
                    "https" => http_proxy(tls.accept(tcp).await?, server, log).await,
                    _ => http_proxy(tcp, server, log).await,
                }
            }
        });
        (address.await, log)
    }
}

async fn answer(tcp: TcpStream, tls: TlsAcceptor, log: Log) -> std::io::Result<()> {
    let mut stream = tls.accept(tcp).await?;
    let head = read_head(&mut stream).await?;
    let session = stream.get_ref().1;
    let name = session.server_name().unwrap_or_default();
    log.add(format!("sni={name} certificate={} {head}", session.peer_certificates().is_some()));
    let body = r#"{"metadata": {}, "items": []}"#;
    let reply = format!("HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{body}");
    stream.write_all(reply.as_bytes()).await?;
    stream.shutdown().await
}

/// It wants the login `me:p@ss`.
async fn http_proxy(
    mut client: impl AsyncRead + AsyncWrite + Unpin,
    server: SocketAddr,
    log: Log,
) -> std::io::Result<()> {
    let head = read_head(&mut client).await?;
    if !head.contains("Basic bWU6cEBzcw==") {
        return client.write_all(b"HTTP/1.1 407 Login\r\n\r\n").await;
    }
    log.add(head.split(' ').nth(1).unwrap().into());
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?)
        .await
        .map(drop)
}

async fn socks_proxy(mut client: TcpStream, server: SocketAddr, log: Log) -> std::io::Result<()> {
    async fn field(client: &mut TcpStream, after: usize) -> std::io::Result<String> {
        client.read_exact(&mut vec![0; after]).await?;
        let mut bytes = vec![0; client.read_u8().await?.into()];
        client.read_exact(&mut bytes).await?;
        Ok(String::from_utf8(bytes).unwrap())
    }
    field(&mut client, 1).await?;
    client.write_all(&[5, 2]).await?;
    let login = [field(&mut client, 1).await?, field(&mut client, 0).await?];
    client.write_all(&[1, u8::from(login != ["me", "p@ss"])]).await?;
    log.add(format!("{}:{}", field(&mut client, 4).await?, client.read_u16().await?));
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?)
        .await
        .map(drop)
}

#[tokio::test]
async fn the_tls_server_name_is_sent_and_checked() {
    let cluster = Cluster::with_certificate_for(&["kubernetes.test"]).await;
    let server = format!("server: 'https://{}'", cluster.address);
    for wrong in [server.clone(), format!("{server}, tls-server-name: other.test")] {
        let problem = cluster.list_nodes(&wrong).await.unwrap_err();
        assert!(problem.cause.contains("not valid for name"), "{problem}");
    }
    assert_eq!(cluster.requests.text(), "");

    cluster.list_nodes(&format!("{server}, tls-server-name: kubernetes.test")).await.unwrap();
    let request = cluster.requests.text();
    assert!(request.starts_with("sni=kubernetes.test "), "{request}");
    assert!(request.contains(&format!("host: {}", cluster.address)), "{request}");
}

#[tokio::test]
async fn each_kind_of_proxy_is_asked_for_the_server_and_not_for_its_tls_name() {
    for scheme in ["http", "https", "socks5"] {
        for (name, extra) in [(HIDDEN, ""), ("kubernetes.test", "tls-server-name: kubernetes.test")]
        {
            let cluster = Cluster::with_certificate_for(&[name, "127.0.0.1"]).await;
            let (proxy, asked) = cluster.proxy(scheme).await;
            let url = format!("{scheme}://me:p%40ss@{proxy}");
            let settings = format!("server: 'https://{HIDDEN}:6443', proxy-url: '{url}', {extra}");
            cluster.list_nodes(&settings).await.unwrap();
            assert_eq!(asked.text(), format!("{HIDDEN}:6443"), "{scheme}");
            assert!(cluster.requests.text().starts_with(&format!("sni={name} ")), "{scheme}");
        }
    }
}

#[tokio::test]
async fn a_proxy_that_fails_is_named_and_never_gone_round() {
    let cluster = Cluster::with_certificate_for(&["127.0.0.1"]).await;
    let (proxy, _) = cluster.proxy("http").await;
    let (untrusted, _) = Cluster::with_certificate_for(&["127.0.0.1"]).await.proxy("https").await;
    for (url, cause) in [
        (format!("http://me:hunter2@{proxy}"), "HTTP 407"),
        (format!("https://me:hunter2@{untrusted}"), "not signed by a trusted"),
        (format!("ftp://me:hunter2@{proxy}"), "must begin with"),
        (format!("http://me:hunter2 @{proxy}"), "proxy"),
    ] {
        let settings = format!("server: 'https://{}', proxy-url: '{url}'", cluster.address);
        let message = cluster.list_nodes(&settings).await.unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
    }
    assert_eq!(cluster.requests.text(), "");
}

#[tokio::test]
async fn a_kubeconfig_and_its_files_may_be_saved_on_windows() {
    let encodings: [fn(String) -> Vec<u8>; 3] = [
        String::into_bytes,
        |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for encode in encodings {
        let cluster = Cluster::with_certificate_for(&["127.0.0.1"]).await;
        cluster.write("token", "first\n");
        cluster.write_kubeconfig(
            &format!("server: 'https://{}', proxy-url: '', tls-server-name: ''", cluster.address),
            "client-certificate: client.pem, client-key: ./client.key, tokenFile: token",
        );
        for name in ["config", "ca.pem", "client.pem", "client.key", "token"] {
            let text = std::fs::read_to_string(cluster.directory.path().join(name)).unwrap();
            cluster.write(name, encode(format!("\u{feff}{}", text.replace('\n', "\r\n"))));
        }
        let admin = cluster.connect().await.unwrap();
        admin.nodes("").await.unwrap();
        cluster.write("token", "second");
        admin.nodes("").await.unwrap();
        let requests = cluster.requests.text();
        for expected in ["certificate=true", "Bearer first\r\n", "Bearer second\r\n"] {
            assert!(requests.contains(expected), "{requests}");
        }
    }
}

#[tokio::test]
async fn a_file_that_cannot_be_used_is_named() {
    let cluster = Cluster::with_certificate_for(&["127.0.0.1"]).await;
    let cause = async || cluster.connect().await.err().unwrap().cause;
    assert!(cause().await.ends_with("config is missing"));
    cluster.write("config", b"\xff\xfeu\0s");
    assert!(cause().await.contains("config is no kubeconfig"));
    cluster.write("config", "kind: Config\n\nusers: hunter2\n");
    assert!(cause().await.ends_with("is not valid YAML at line 3"));
    cluster.write_kubeconfig("server: 'https://127.0.0.1'", "tokenFile: absent");
    assert!(cause().await.contains("cannot read the tokenFile"));
    cluster.write("ca.pem", "<html>");
    assert!(cause().await.contains("ca.pem holds no PEM"));
}
