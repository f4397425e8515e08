//! Serves figures in Prometheus' text format.

use std::convert::Infallible;
use std::fmt::{Display, Write};
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use http::{Request, Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

pub struct Page(String);

impl Default for Page {
    fn default() -> Self {
        let mut page = Self(String::new());
        let version = [(env!("CARGO_PKG_VERSION"), 1)];
        page.labelled("build_info", "The version of nodegraft.", "version", version);
        page
    }
}

impl Page {
    /// A name that ends in `_total` is a counter, and any other a gauge.
    fn describe(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP nodegraft_{name} {help}\n# TYPE nodegraft_{name} {kind}");
    }

    /// A value that is not known is left out.
    pub fn single(&mut self, name: &str, help: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.describe(name, help);
            let _ = writeln!(self.0, "nodegraft_{name} {value}");
        }
    }

    pub fn labelled(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (impl AsRef<str>, impl Display)>,
    ) {
        self.describe(name, help);
        for (text, value) in values {
            let text = text.as_ref().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            let _ = writeln!(self.0, "nodegraft_{name}{{{label}=\"{text}\"}} {value}");
        }
    }

    pub fn traffic(&mut self, name: &str, interface: &str) {
        // With no count there is no sample, which is not the same as zero.
        let link = crate::netlink::link::find(interface).ok().flatten();
        let counts =
            link.iter().flat_map(|link| [("in", link.received_bytes), ("out", link.sent_bytes)]);
        self.labelled(name, "Bytes through the overlay's interface.", "direction", counts);
    }
}

/// Never returns. A port that is taken stops nothing else, and is tried again.
pub async fn serve(address: Option<SocketAddr>, gather: impl AsyncFn() -> Page) {
    let Some(address) = address else { return std::future::pending().await };
    let mut warned = false;
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            Err(error) if !std::mem::replace(&mut warned, true) => tracing::warn!(
                "cannot serve metrics on {address}: {error}. Free the port, or set spec.metrics.listen."
            ),
            Err(_) => {}
        }
        sleep(Duration::from_secs(10)).await;
    };
    let answer = async |request: Request<hyper::body::Incoming>| {
        let found = request.uri().path() == "/metrics";
        let mut response = Response::new(if found { gather().await.0 } else { String::new() });
        *response.status_mut() = if found { StatusCode::OK } else { StatusCode::NOT_FOUND };
        let format = header::HeaderValue::from_static("text/plain; version=0.0.4");
        response.headers_mut().insert(header::CONTENT_TYPE, format);
        Ok::<_, Infallible>(response)
    };
    let attend = async |stream: TcpStream| {
        let service = hyper::service::service_fn(&answer);
        let exchange =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        let _ = timeout(Duration::from_secs(10), exchange).await;
    };
    let callers = futures::stream::repeat(()).then(|()| listener.accept());
    callers
        .for_each_concurrent(16, async |caller| match caller {
            Ok((stream, _)) => attend(stream).await,
            Err(_) => sleep(Duration::from_millis(100)).await,
        })
        .await;
}
