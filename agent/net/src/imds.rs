//! EC2's instance metadata service. This is the only place that names its address.

use bytes::Bytes;
use model::Result;
use model::config::MAX_BYTES;

use crate::client::Http;
use crate::response::body;
use crate::retry::retrying;

const SERVICE: &str = "http://169.254.169.254/latest";

pub struct Imds {
    http: Http,
    token: Option<Bytes>,
}

impl Imds {
    pub async fn open() -> Result<Self> {
        let http = Http::local()?;
        let url = format!("{SERVICE}/api/token");
        let request_token = || {
            let put = http.request(reqwest::Method::PUT, &url).header("Content-Length", "0");
            http.send(put.header("X-aws-ec2-metadata-token-ttl-seconds", "60"))
        };
        // Other clouds copy the service without its tokens.
        let response = retrying(request_token).await?;
        let token =
            if response.status().is_success() { Some(body(response, 4096).await?) } else { None };
        Ok(Self { http, token })
    }

    pub async fn get(&self, path: &str) -> Result<Bytes> {
        let request = || {
            let request = self.http.get(&format!("{SERVICE}/{path}"));
            match &self.token {
                Some(token) => request.header("X-aws-ec2-metadata-token", &token[..]),
                None => request,
            }
        };
        self.http.fetch(request, MAX_BYTES).await
    }

    /// One value below `meta-data`.
    pub async fn text(&self, key: &str) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.get(&format!("meta-data/{key}")).await?).trim().to_owned())
    }
}
