"""What users hand in: conversion, checks, and the messages that name what is wrong."""
