//! What an administrator reads in SSM: a public parameter, and what is registered under a role.

use aws_sdk_ssm::types::InstanceInformationStringFilter;
use aws_sdk_ssm::types::{DescribeActivationsFilter, DescribeActivationsFilterKeys};
use net::Http;

use crate::retry::retrying;
use crate::transport::{malformed, unreadable};
use crate::{Credentials, Error, sdk};

pub struct Ssm<'a> {
    pub http: &'a Http,
    pub region: &'a str,
    pub credentials: &'a Credentials,
}

impl Ssm<'_> {
    fn client(&self) -> Result<aws_sdk_ssm::Client, Error> {
        Ok(sdk::client!(aws_sdk_ssm, self.http, self.region, self.credentials))
    }

    pub async fn parameter(&self, name: &str) -> Result<String, Error> {
        const ACTION: &str = "ssm:GetParameter";
        let call = self.client()?.get_parameter().name(name);
        let attempt =
            || async { call.clone().send().await.map_err(|error| sdk::error(ACTION, &error)) };
        let found = retrying(attempt).await?.parameter;
        found.and_then(|parameter| parameter.value).ok_or_else(|| unreadable(ACTION))
    }

    /// The IDs of the managed instances.
    pub async fn instances_of_role(&self, role: &str) -> Result<Vec<String>, Error> {
        let filter = InstanceInformationStringFilter::builder().key("IamRole").values(role).build();
        let call =
            self.client()?.describe_instance_information().filters(filter.map_err(malformed)?);
        let attempt = || async {
            let all = call.clone().into_paginator().items().send().try_collect().await;
            all.map_err(|error| sdk::error("ssm:DescribeInstanceInformation", &error))
        };
        Ok(retrying(attempt).await?.into_iter().filter_map(|one| one.instance_id).collect())
    }

    /// Their IDs.
    pub async fn activations_of_role(&self, role: &str) -> Result<Vec<String>, Error> {
        let filter = DescribeActivationsFilter::builder()
            .filter_key(DescribeActivationsFilterKeys::IamRole)
            .filter_values(role);
        let call = self.client()?.describe_activations().filters(filter.build());
        let attempt = || async {
            let all = call.clone().into_paginator().items().send().try_collect().await;
            all.map_err(|error| sdk::error("ssm:DescribeActivations", &error))
        };
        Ok(retrying(attempt).await?.into_iter().filter_map(|one| one.activation_id).collect())
    }
}
