//! Serves metrics in Prometheus's text format.

use std::convert::Infallible;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use futures::StreamExt;
use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::{EncodeGaugeValue, prometheus_text};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

const REBIND: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_secs(10)).without_max_times();

type Labels = [(&'static str, String); 1];

/// The metrics of one scrape. Each name gets the prefix `nodegraft_`.
pub struct Exposition(Registry);

impl Default for Exposition {
    fn default() -> Self {
        let mut metrics = Self(Registry::with_prefix("nodegraft"));
        let version = [(env!("CARGO_PKG_VERSION"), 1)];
        metrics.gauges("build_info", "The version of nodegraft", "version", version);
        metrics
    }
}

impl Exposition {
    pub fn gauge<N>(&mut self, name: &str, help: &str, value: N)
    where
        N: EncodeGaugeValue + Debug + Send + Sync + 'static,
    {
        self.0.register(name, help, ConstGauge::new(value));
    }

    pub fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstCounter::new(value));
    }

    /// One gauge for each value of the label.
    pub fn gauges(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        samples: impl IntoIterator<Item = (impl ToString, usize)>,
    ) {
        let samples = samples.into_iter().map(|(text, value)| ([text], value));
        self.gauges_by(name, help, [label], samples);
    }

    /// The same for several labels.
    pub fn gauges_by<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&'static str; N],
        samples: impl IntoIterator<Item = ([impl ToString; N], usize)>,
    ) {
        let family = Family::<Vec<(&str, String)>, Gauge>::default();
        for (texts, value) in samples {
            let labels = labels.into_iter().zip(texts.map(|text| text.to_string())).collect();
            family.get_or_create(&labels).set(i64::try_from(value).unwrap_or(i64::MAX));
        }
        self.0.register(name, help, family);
    }

    /// One counter for each value of the label. The name gets the suffix `_total`.
    pub fn counters(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        samples: impl IntoIterator<Item = (impl ToString, u64)>,
    ) {
        let family = Family::<Labels, Counter>::default();
        for (text, value) in samples {
            family.get_or_create(&[(label, text.to_string())]).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    /// The counters of the bytes through an interface.
    pub fn traffic(&mut self, name: &str, interface: &str) {
        // With no count there is no sample, which is not the same as zero.
        let link = crate::netlink::link::find(interface).ok().flatten();
        let counts =
            link.iter().flat_map(|link| [("in", link.received_bytes), ("out", link.sent_bytes)]);
        self.counters(name, "Bytes through the overlay's interface", "direction", counts);
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.0).expect("a String takes any text");
        text
    }
}

/// Never returns. A port that is taken stops nothing else, and is tried again.
pub async fn serve(address: Option<SocketAddr>, gather: impl AsyncFn() -> Exposition) {
    let Some(address) = address else { return std::future::pending().await };
    let mut has_warned = false;
    let warn_once = |error: &std::io::Error, _| {
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                "cannot serve metrics on {address}: {error}. Free the port, or set spec.metrics.listen."
            );
        }
    };
    let Ok(listener) = (|| TcpListener::bind(address)).retry(REBIND).notify(warn_once).await else {
        return std::future::pending().await;
    };
    let answer = async |request: Request<hyper::body::Incoming>| {
        let mut response = Response::new(String::new());
        if request.uri().path() == "/metrics" {
            *response.body_mut() = gather().await.text();
            let format = HeaderValue::from_static(prometheus_text::CONTENT_TYPE);
            response.headers_mut().insert(header::CONTENT_TYPE, format);
        } else {
            *response.status_mut() = StatusCode::NOT_FOUND;
        }
        Ok::<_, Infallible>(response)
    };
    let serve_client = async |stream: TcpStream| {
        let service = hyper::service::service_fn(&answer);
        let exchange =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        let _ = timeout(Duration::from_secs(10), exchange).await;
    };
    let clients = futures::stream::repeat(()).then(|()| listener.accept());
    clients
        .for_each_concurrent(16, async |client| match client {
            Ok((stream, _)) => serve_client(stream).await,
            Err(_) => sleep(Duration::from_millis(100)).await,
        })
        .await;
}
