# CloudFormation for cluster.yaml: who may reach its nodes, and what they may touch.
# docs/cluster.md gives the command. This file has never been tried on a real cloud.
AWSTemplateFormatVersion: "2010-09-09"
Description: The security group and the head's role of reachability-sweeper

Parameters:
  Address:
    Description: The public address of the machine that runs `ray up`
    Type: String
    AllowedPattern: '[1-9][0-9]{0,2}(\.[0-9]{1,3}){3}'
    ConstraintDescription: must be one IPv4 address, such as 203.0.113.7, and not a range
  Bucket:
    Description: The S3 bucket for runs
    Type: String
    AllowedPattern: '[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]'
    ConstraintDescription: must be the name of one bucket, without s3://
  Image:
    Description: The ImageId of cluster.yaml
    Type: AWS::EC2::Image::Id

Resources:
  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupName: reachability-sweeper-nodes
      GroupDescription: SSH from one address, and all traffic between the nodes
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {"Fn::Sub": "${Address}/32"}}
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {"Fn::GetAtt": [Nodes, GroupId]}
      SourceSecurityGroupId: {"Fn::GetAtt": [Nodes, GroupId]}
      IpProtocol: "-1"

  # Only the driver, on the head, uses the bucket. Workers have no role, and with no iam:PassRole
  # the head can give them none.
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: runs
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["s3:ListBucket"]
                Resource:
                  - Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}"
              - Effect: Allow
                Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
                Resource:
                  - Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}/*"
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: ListNodes  # EC2 cannot narrow this to some instances
                Effect: Allow
                Action: ["ec2:DescribeInstances"]
                Resource: ["*"]
                Condition: {StringEquals: {"aws:RequestedRegion": {Ref: "AWS::Region"}}}
              - Sid: LaunchOnlyIntoThisCluster
                Effect: Allow
                Action: ["ec2:RunInstances"]
                Resource:
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"
                Condition: {StringEquals: {"aws:RequestTag/ray-cluster-name": reachability-sweeper}}
              - Sid: LaunchOnlyThisImageInThisGroup
                Effect: Allow
                Action: ["ec2:RunInstances"]
                Resource:
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}::image/${Image}"
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/${Nodes.GroupId}"
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:subnet/*"
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/*"
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:volume/*"
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*"
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:spot-instances-request/*"
              - Sid: TagAtLaunch
                Effect: Allow
                Action: ["ec2:CreateTags"]
                Resource:
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Sid: TagAndEndOnlyThisClustersNodes
                Effect: Allow
                Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
                Resource:
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"
                Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": reachability-sweeper}}
              - Sid: FirstSpotRequestOfAnAccount
                Effect: Allow
                Action: ["iam:CreateServiceLinkedRole"]
                Resource:
                  - Fn::Sub: "arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/spot.amazonaws.com/*"
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [{Ref: HeadRole}]

Outputs:
  SecurityGroup:
    Value: {"Fn::GetAtt": [Nodes, GroupId]}
  HeadProfile:
    Value: {Ref: HeadProfile}
