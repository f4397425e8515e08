//! The Query protocol of EC2, CloudFormation and IAM, whose SDKs are too large for so few calls.

use std::time::SystemTime;

use net::Http;
use roxmltree::{Document, Node};

use crate::error::check_clock;
use crate::retry::retrying;
use crate::signing::{self, Scope, encode};
use crate::transport::{self, MAX_REPLY, malformed};
use crate::{Credentials, Error, Refusal};

pub type Xml<'a, 'b> = Node<'a, 'b>;

pub fn child<'a, 'b>(node: Xml<'a, 'b>, name: &str) -> Option<Xml<'a, 'b>> {
    node.children().find(|child| child.has_tag_name(name))
}

pub fn text<'a>(node: Xml<'a, '_>, name: &str) -> Option<&'a str> {
    child(node, name)?.text()
}

pub fn items<'a, 'b>(node: Xml<'a, 'b>, list: &str) -> impl Iterator<Item = Xml<'a, 'b>> {
    child(node, list).into_iter().flat_map(|list| list.children()).filter(Node::is_element)
}

/// `PREFIX.1`, `PREFIX.2` and so on, each with its value.
pub fn numbered(prefix: &str, values: &[impl AsRef<str>]) -> Vec<(String, String)> {
    (1..).zip(values).map(|(n, value)| (format!("{prefix}.{n}"), value.as_ref().into())).collect()
}

pub struct Query<'a> {
    pub http: &'a Http,
    pub credentials: &'a Credentials,
    pub host: String,
    pub scope: Scope<'a>,
    pub version: &'static str,
}

impl Query<'_> {
    /// `read` gets the element that holds the result, and gives `None` for another shape.
    pub async fn call<T>(
        &self,
        action: &'static str,
        parameters: &[(impl AsRef<str>, impl AsRef<str>)],
        read: impl Fn(Xml<'_, '_>) -> Option<T>,
    ) -> Result<T, Error> {
        let name = action.split_once(':').map_or(action, |(_, name)| name);
        let given = parameters.iter().map(|(key, value)| (key.as_ref(), value.as_ref()));
        let pairs = [("Action", name), ("Version", self.version)].into_iter().chain(given);
        let form = Vec::from_iter(pairs.map(|(key, text)| format!("{key}={}", encode(text))));
        let form = form.join("&");
        let attempt = || async {
            let request = transport::request(
                http::Method::POST,
                &self.host,
                "/",
                &[("content-type", "application/x-www-form-urlencoded")],
                form.clone().into(),
            )?;
            let signed = signing::with_role(request, self.scope, self.credentials)?;
            let response = self.http.execute(signed.try_into().map_err(malformed)?).await?;
            let status = response.status();
            let date = response.headers().get("date").cloned();
            let body = net::body(response, MAX_REPLY).await?;
            let document = str::from_utf8(&body).ok().and_then(|xml| Document::parse(xml).ok());
            if status.is_success() {
                let root = document.as_ref().map(Document::root_element);
                // EC2 has no such wrapper.
                let result = root.map(|root| child(root, &format!("{name}Result")).unwrap_or(root));
                return result.and_then(&read).ok_or_else(|| transport::unreadable(action));
            }
            check_clock(date.as_ref().and_then(|date| date.to_str().ok()), SystemTime::now())?;
            Err(Error::Refused(Refusal::of_xml(action, status.as_u16(), &body)))
        };
        retrying(attempt).await
    }

    /// Every page. `token` is the parameter that asks for the next one, and the element that offers it.
    pub async fn list<T>(
        &self,
        action: &'static str,
        parameters: &[(String, String)],
        (parameter, element): (&str, &str),
        read: impl Fn(Xml<'_, '_>) -> Option<Vec<T>>,
    ) -> Result<Vec<T>, Error> {
        let mut all = Vec::new();
        let mut asked = parameters.to_vec();
        loop {
            let page =
                |reply: Xml<'_, '_>| Some((read(reply)?, text(reply, element).map(str::to_owned)));
            let (found, next) = self.call(action, &asked, page).await?;
            all.extend(found);
            let Some(next) = next else { return Ok(all) };
            asked = [parameters, &[(parameter.to_owned(), next)]].concat();
        }
    }
}
