# Publishes Dockerfile.ci under the name in the variable IMAGE: REGISTRY/OWNER/NAME.
# GitHub's own registry needs nothing more; another needs REGISTRY_USER and REGISTRY_TOKEN.
name: Image

on:
  push:
    branches: [main]
    paths: [Dockerfile.ci, .github/workflows/image.yml]
  workflow_dispatch:

permissions:
  contents: read

concurrency: image

jobs:
  publish:
    if: vars.IMAGE != ''
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    env:
      IMAGE: ${{ vars.IMAGE }}
      # The driver that a host needs is read from the tag, so it must match the base.
      TAG: cuda12.9-${{ github.sha }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build
        run: docker build --tag "$IMAGE:$TAG" - < Dockerfile.ci
      - name: Check
        run: >-
          docker run --rm --entrypoint sh "$IMAGE:$TAG" -ec
          'g++ --version; git --version; uv --version; /usr/sbin/sshd -t;
          python3 -c "import pytest, torch; assert torch.version.cuda"'
      - name: Publish
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
        run: |
          docker login --username "$REGISTRY_USER" --password-stdin "${IMAGE%%/*}" <<< "$REGISTRY_TOKEN"
          docker push "$IMAGE:$TAG"
          echo "Published \`$IMAGE:$TAG\`" >> "$GITHUB_STEP_SUMMARY"
