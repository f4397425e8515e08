# Signs the download for S3 with the keys of the instance's role. It becomes a part of fetch.sh.
# shellcheck shell=sh disable=SC2034,SC2154
metadata() {
    curl --config - --fail --silent --show-error --max-time 10 --request "$1" \
        "http://169.254.169.254/latest/$2" <<END
header = "$3"
END
}
token="X-aws-ec2-metadata-token: $(metadata PUT api/token 'X-aws-ec2-metadata-token-ttl-seconds: 60')"
role=$(metadata GET meta-data/iam/security-credentials/ "$token")
keys=$(metadata GET "meta-data/iam/security-credentials/$role" "$token")
key() {
    printf '%s\n' "$keys" | sed -n "s/.*\"$1\" *: *\"\([^\"]*\)\".*/\1/p"
}
curl_settings="aws-sigv4 = \"aws:amz:$region:s3\"
user = \"$(key AccessKeyId):$(key SecretAccessKey)\"
header = \"x-amz-security-token: $(key Token)\"
header = \"x-amz-content-sha256: $(printf '' | sha256sum | cut -d ' ' -f 1)\""
