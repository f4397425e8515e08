//! Reads responses.

use bytes::Bytes;
use model::{Problem, Result};
use reqwest::{Response, StatusCode, Url};

use crate::failure;

/// After a redirect, the query may hold a signature.
fn without_query(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

pub fn successful(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let what = format!("cannot fetch {}", without_query(response.url()));
    let cause = format!("the server answered HTTP {status}");
    Err(if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        Problem::new(what, cause, "Try again in a few minutes.").transient()
    } else {
        Problem::new(what, cause, "Check that the file exists and that no proxy blocks it.")
    })
}

/// `None` at the end of the body.
pub async fn next_chunk(response: &mut Response) -> Result<Option<Bytes>> {
    let chunk = response.chunk().await;
    chunk.map_err(|error| failure::explain(&error, response.url(), None))
}

pub async fn body(mut response: Response, limit: usize) -> Result<Bytes> {
    let mut bytes = Vec::new();
    while let Some(chunk) = next_chunk(&mut response).await? {
        if bytes.len() + chunk.len() > limit {
            return Err(Problem::new(
                format!("cannot read {}", without_query(response.url())),
                format!("it is larger than {limit} bytes"),
                "Check that no proxy or captive portal answers in its place.",
            ));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes.into())
}
