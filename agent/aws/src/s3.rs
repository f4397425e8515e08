//! S3, as far as filling a mirror needs it.

use aws_lc_rs::digest::{SHA256, digest};
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SigningSettings, UriPathNormalizationMode,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use model::{Problem, Result, partition};
use net::Http;

use crate::error::check_clock;
use crate::retry::retrying;
use crate::signing::{self, Scope, encode};
use crate::transport::{self, MAX_REPLY, malformed};
use crate::{Credentials, Error, Refusal, endpoint};

pub struct Bucket<'a> {
    http: &'a Http,
    credentials: &'a Credentials,
    name: &'a str,
    region: &'a str,
    host: String,
    /// What comes before a key in a path.
    root: String,
}

impl<'a> Bucket<'a> {
    /// Fails unless the bucket is in this region, and open to these credentials.
    pub async fn open(
        http: &'a Http,
        credentials: &'a Credentials,
        name: &'a str,
        region: &'a str,
    ) -> Result<Self> {
        let refuse = |cause: &str, fix: &str| {
            Problem::new(format!("cannot use the bucket {name}"), cause, fix)
        };
        let is_allowed = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '.' | '-');
        if !(3..=63).contains(&name.len()) || !name.chars().all(is_allowed) {
            return Err(refuse(
                "that is not a bucket's name",
                "Give the name alone, without s3://.",
            ));
        }
        let regional = partition::service_host("s3", region);
        let (host, root) = match endpoint::named("s3")? {
            Some(host) => (host, format!("/{name}")),
            // S3's certificate covers only one label before its own name.
            None if name.contains('.') => (regional, format!("/{name}")),
            None => (format!("{name}.{regional}"), String::new()),
        };
        let bucket = Self { http, credentials, name, region, host, root };
        match bucket.call("s3:HeadBucket", Method::HEAD, "", &[], &[]).await {
            Ok(()) => Ok(bucket),
            Err(Error::Refused(refusal)) if refusal.status == 404 => Err(refuse(
                "it does not exist",
                &format!("Create it with `aws s3 mb s3://{name} --region {region}`."),
            )),
            Err(Error::Refused(refusal)) if refusal.status == 403 => Err(refuse(
                "access is denied",
                "Check the credentials, and that they are allowed s3:ListBucket and s3:PutObject on it.",
            )),
            Err(error) => Err(error.explained_to("caller")),
        }
    }

    fn path(&self, key: &str) -> String {
        format!("{}/{}", self.root, key.split('/').map(encode).collect::<Vec<_>>().join("/"))
    }

    pub fn url(&self, key: &str) -> String {
        format!("https://{}{}", self.host, self.path(key))
    }

    pub async fn put(&self, key: &str, body: &[u8], public: bool) -> Result<()> {
        // A bucket with Object Lock takes nothing without one.
        let checksum = BASE64_STANDARD.encode(digest(&SHA256, body));
        let mut headers = vec![("x-amz-checksum-sha256", checksum.as_str())];
        if public {
            headers.push(("x-amz-acl", "public-read"));
        }
        self.call("s3:PutObject", Method::PUT, key, &headers, body).await.map_err(|error| {
            let problem = error.explained_to("caller").during(format!("cannot upload {key}"));
            if public && !problem.is_transient() {
                problem.fixed_by("Allow s3:PutObject. A bucket that has ACLs off, or blocks public ones, takes no --public-read.")
            } else {
                problem
            }
        })
    }

    async fn call(
        &self,
        action: &'static str,
        method: Method,
        key: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<(), Error> {
        retrying(|| async {
            let mut settings = SigningSettings::default();
            settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
            let request = transport::request(
                method.clone(),
                &self.host,
                &self.path(key),
                headers,
                body.into(),
            )?;
            let scope = Scope { service: "s3", region: self.region };
            let now = std::time::SystemTime::now();
            let signed = signing::with_settings(request, scope, self.credentials, settings, now)?;
            let reply = self.http.execute(signed.try_into().map_err(malformed)?).await?;
            if reply.status().is_success() {
                return Ok(());
            }
            let header = |name| reply.headers().get(name)?.to_str().ok();
            check_clock(header("date"), std::time::SystemTime::now())?;
            if let Some(home) = header("x-amz-bucket-region").filter(|&home| home != self.region) {
                return Err(Error::Failed(Problem::new(
                    format!("cannot use the bucket {}", self.name),
                    format!("it is in {home}, and not in {}", self.region),
                    "Name a bucket in the cluster's region, and give that region as --region.",
                )));
            }
            let status = reply.status().as_u16();
            let text = net::body(reply, MAX_REPLY).await?;
            Err(Error::Refused(Refusal::of_xml(action, status, &text)))
        })
        .await
    }
}
