//! S3, as far as a mirror and the bucket of `setup` need it.

use std::time::{Duration, SystemTime};

use aws_lc_rs::digest::{SHA256, digest};
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignatureLocation, SigningSettings,
    UriPathNormalizationMode,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::Method;
use model::{Problem, Result, Secret, partition};
use net::Http;

use crate::error::check_clock;
use crate::query::text;
use crate::retry::retrying;
use crate::signing::{self, Scope, encode};
use crate::transport::{self, MAX_REPLY, malformed};
use crate::{Credentials, Error, Refusal, endpoint};

/// The longest life of a presigned URL.
pub const MAX_URL_LIFE: Duration = Duration::from_hours(7 * 24);
/// Of an object that is read into memory.
const MAX_OBJECT: usize = 512 << 20;

fn signing_settings() -> SigningSettings {
    let mut settings = SigningSettings::default();
    settings.percent_encoding_mode = PercentEncodingMode::Single;
    settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
    settings
}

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
    pub fn new(
        http: &'a Http,
        credentials: &'a Credentials,
        name: &'a str,
        region: &'a str,
    ) -> Result<Self> {
        let regional = partition::service_host("s3", region);
        let (host, root) = match endpoint::named("s3")? {
            Some(host) => (host, format!("/{name}")),
            // S3's certificate covers only one label before its own name.
            None if name.contains('.') => (regional, format!("/{name}")),
            None => (format!("{name}.{regional}"), String::new()),
        };
        Ok(Self { http, credentials, name, region, host, root })
    }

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
        let bucket = Self::new(http, credentials, name, region)?;
        match bucket.call("s3:HeadBucket", Method::HEAD, &bucket.path(""), &[], &[]).await {
            Ok(_) => Ok(bucket),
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
        self.call("s3:PutObject", Method::PUT, &self.path(key), &headers, body).await.map(drop).map_err(|error| {
            let problem = error.explained_to("caller").during(format!("cannot upload {key}"));
            if public && !problem.is_transient() {
                problem.fixed_by("Allow s3:PutObject. A bucket that has ACLs off, or blocks public ones, takes no --public-read.")
            } else {
                problem
            }
        })
    }

    pub async fn get(&self, key: &str) -> Result<Bytes, Error> {
        self.call("s3:GetObject", Method::GET, &self.path(key), &[], &[]).await
    }

    pub async fn delete(&self, key: &str) -> Result<(), Error> {
        self.call("s3:DeleteObject", Method::DELETE, &self.path(key), &[], &[]).await.map(drop)
    }

    /// The first thousand.
    pub async fn keys(&self) -> Result<Vec<String>, Error> {
        const ACTION: &str = "s3:ListBucket";
        let path = format!("{}?list-type=2", self.path(""));
        let reply = self.call(ACTION, Method::GET, &path, &[], &[]).await?;
        let document =
            str::from_utf8(&reply).ok().and_then(|xml| roxmltree::Document::parse(xml).ok());
        let document = document.ok_or_else(|| transport::unreadable(ACTION))?;
        let objects = document.root_element().children();
        Ok(objects.filter_map(|object| Some(text(object, "Key")?.to_owned())).collect())
    }

    /// Lets anyone download the object. It ends early with the credentials that have signed it.
    pub fn presigned_url(&self, key: &str, life: Duration) -> Result<Secret> {
        let mut settings = signing_settings();
        settings.signature_location = SignatureLocation::QueryParams;
        settings.expires_in = Some(life);
        let request = transport::request(Method::GET, &self.host, &self.path(key), &[], vec![])?;
        let signed = signing::without_payload(request, self.scope(), self.credentials, settings)?;
        Ok(Secret::new(signed.uri().to_string()))
    }

    fn scope(&self) -> Scope<'_> {
        Scope { service: "s3", region: self.region }
    }

    async fn call(
        &self,
        action: &'static str,
        method: Method,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<Bytes, Error> {
        retrying(|| async {
            let mut settings = signing_settings();
            settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
            let request =
                transport::request(method.clone(), &self.host, path, headers, body.into())?;
            let now = SystemTime::now();
            let signed =
                signing::with_settings(request, self.scope(), self.credentials, settings, now)?;
            let reply = self.http.execute(signed.try_into().map_err(malformed)?).await?;
            if reply.status().is_success() {
                return Ok(net::body(reply, MAX_OBJECT).await?);
            }
            let header = |name| reply.headers().get(name)?.to_str().ok();
            check_clock(header("date"), SystemTime::now())?;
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
